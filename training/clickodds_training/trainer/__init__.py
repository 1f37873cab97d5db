"""Fitting one model: initialization, the training loop, checkpoints and calibration."""
