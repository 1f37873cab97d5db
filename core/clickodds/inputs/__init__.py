"""Readers that convert JSON, Arrow, Python rows and bid requests to a `RawBatch`."""
