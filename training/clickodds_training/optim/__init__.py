"""Embedding lookups and sparse optimizers for the embedding table."""
