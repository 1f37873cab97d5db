"""The Python client of the scoring service. It does not import numba."""
