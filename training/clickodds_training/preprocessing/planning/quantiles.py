"""Quantile bucket boundaries for numeric fields."""

import numpy as np

from clickodds.arrays import Float64Array

_MIN_BUCKETS, _MAX_BUCKETS = 8, 64


def compute_bucket_boundaries(values: Float64Array) -> tuple[float, ...]:
    """Return the boundaries of approximately equal-frequency buckets. NaN is ignored.

    Boundaries are midpoints between values, so a rounding error cannot change a value's bucket.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    bucket_count = int(np.clip(np.sqrt(counts.sum()) / 8, _MIN_BUCKETS, _MAX_BUCKETS))
    midpoints = distinct[:-1] / 2 + distinct[1:] / 2
    if len(distinct) > bucket_count:
        # Cap the counts, so that a dominant value such as 0 uses only one bucket.
        cumulative = np.cumsum(np.minimum(counts, counts.sum() / bucket_count))
        quantiles = np.arange(1, bucket_count) * cumulative[-1] / bucket_count
        indices = np.searchsorted(cumulative, quantiles)
        midpoints = midpoints[np.minimum(indices, len(midpoints) - 1)]
    return tuple(sorted({float(f"{midpoint:.12g}") for midpoint in midpoints}))
