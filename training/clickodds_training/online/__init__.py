"""Gradient steps and backtests for the online learner in `clickodds.learning`."""
