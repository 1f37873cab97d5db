"""Stores for user event histories, in SQLite or Redis."""
