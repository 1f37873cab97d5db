"""What each target of a model with several targets is trained on.

The primary target is learned on the sampled rows, and its calibration undoes negative sampling.
A secondary target is weighted instead, so its logit already describes the traffic.
"""

from dataclasses import dataclass

import numpy as np

from clickodds.arrays import Float32Array


def mask_unreached_stages(labels: Float32Array, funnel: bool) -> Float32Array:
    """In a funnel, mark a label as unknown unless the preceding stage is positive.

    Each stage then learns its probability given the preceding one. The sum of the stages' log
    losses is the negative log-likelihood of the whole funnel, over all impressions.

    Args:
        labels: [row_count, target_count] labels per impression. NaN is unknown.
    """
    if not funnel:
        return labels
    stage_labels = labels.copy()
    stage_labels[:, 1:][labels[:, :-1] != 1] = np.nan
    return stage_labels


@dataclass(frozen=True)
class TargetEncoder:
    """Converts the labels of a log to the labels and weights of the loss."""

    funnel: bool = False
    negative_rate: float = 1.0

    def encode_labels(
        self, labels: Float32Array, weights: Float32Array
    ) -> tuple[Float32Array, Float32Array]:
        """Return [row_count, target_count] labels and weights. Both are 0 where unknown."""
        stage_labels = mask_unreached_stages(labels, self.funnel)
        target_weights = weights[:, None] * ~np.isnan(stage_labels)
        if self.negative_rate < 1:
            target_weights[labels[:, 0] == 0, 1:] /= self.negative_rate
        return np.nan_to_num(stage_labels), target_weights
