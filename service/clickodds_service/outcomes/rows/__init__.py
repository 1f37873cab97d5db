"""The compact binary form in which rows wait for their outcomes."""
