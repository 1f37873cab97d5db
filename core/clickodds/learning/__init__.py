"""Online learning: updating a served model and writing the result as delta versions."""
