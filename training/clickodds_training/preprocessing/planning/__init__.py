"""Schema inference: from `TableBatch` samples and settings to a `FeaturePlan`."""
