"""Encoded datasets, training batches and synthetic logs."""
