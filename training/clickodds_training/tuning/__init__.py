"""Hyperparameter search and ensemble selection, from a `Dataset` to a `TrainedModel`."""
