"""The HTTP scoring service."""
