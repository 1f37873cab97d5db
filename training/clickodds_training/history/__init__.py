"""Synthetic user-item interaction logs."""
