"""Metrics, structured logging and the prediction log."""
