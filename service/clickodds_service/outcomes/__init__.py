"""Joins scored rows with their outcomes, and measures the quality of served probabilities."""
