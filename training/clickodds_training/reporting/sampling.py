"""Stratified sampling, so that a small sample still has many clicks."""

import numpy as np

from clickodds.arrays import Float32Array, Int64Array

_MAX_SCANNED_ROWS = 1 << 23


def sample_by_class(labels: Float32Array, max_rows: int) -> tuple[Int64Array, Int64Array]:
    """Return the indices of the first positive and the first negative rows of shuffled `labels`.

    There are at most `max_rows` in total, and at most a third of `max_rows` are positive.
    """
    head = np.asarray(labels[:_MAX_SCANNED_ROWS])
    positive_rows = np.flatnonzero(head)[: max_rows // 3]
    return positive_rows, np.flatnonzero(head == 0)[: max_rows - len(positive_rows)]
