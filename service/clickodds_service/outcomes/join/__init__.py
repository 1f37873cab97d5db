"""The join, which runs in one process per model. Workers do not import it."""
