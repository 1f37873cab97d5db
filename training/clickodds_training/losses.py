"""The log loss of logits, which training, selection and evaluation share."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Float = TypeVar("_Float", np.float32, np.float64)


def compute_row_log_losses(labels: NDArray[Any], logits: NDArray[_Float]) -> NDArray[_Float]:
    """Compute each row's unweighted log loss in the dtype of `logits`, which may be infinite."""
    negative_margins = logits * (1 - 2 * labels.astype(logits.dtype, copy=False))
    # This form of softplus is several times as fast as `np.logaddexp` in float32.
    losses: NDArray[_Float] = np.maximum(negative_margins, 0) + np.log1p(np.exp(-np.abs(logits)))
    return losses
