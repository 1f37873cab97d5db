"""Corrections for delayed labels and position bias, as weights that every model inherits."""
