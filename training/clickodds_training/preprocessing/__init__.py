"""Preprocessing: plans the features of a log, then encodes and splits it into a `Dataset`."""
