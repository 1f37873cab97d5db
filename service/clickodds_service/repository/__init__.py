"""Persistent state of each model: bundles, the rollout and the worker registry."""
