"""Stored model artifacts: bundles, their manifests and their version names."""
