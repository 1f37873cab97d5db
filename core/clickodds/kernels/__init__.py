"""Hashing, parsing and formatting of single values, mostly compiled with numba."""
