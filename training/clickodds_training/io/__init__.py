"""Reading logs from files and data frames as batches of strings, and writing tables."""
