"""Out-of-core encoding: from a log and a `FeaturePlan` to the files of a `Dataset`."""
