"""User settings and hyperparameters."""
