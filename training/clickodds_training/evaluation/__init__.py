"""Metrics, offline scoring and evaluation, and replay of logs against a service."""
