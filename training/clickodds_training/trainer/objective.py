"""The objective: the training loss, and the validation loss that model selection minimizes.

Both are a weighted sum of one log loss per target. A model with fewer outputs than there are
targets predicts the first ones.
"""

import numpy as np
import torch
from torch import Tensor

from clickodds.arrays import Float32Array
from clickodds_training.data.batches import TrainingBatch
from clickodds_training.data.training_data import TrainingData
from clickodds_training.losses import compute_row_log_losses


def compute_batch_loss(logits: Tensor, batch: TrainingBatch) -> Tensor:
    """Return a network's loss, summed over the rows. Labels may be fractional."""
    logits = logits.float().reshape(len(batch), -1)
    labels, weights = (
        torch.from_numpy(array[:, : logits.shape[1]]).to(logits.device)
        for array in (batch.target_labels, batch.target_weights)
    )
    return torch.nn.functional.binary_cross_entropy_with_logits(
        logits, labels, weights, reduction="sum"
    )


def compute_validation_row_losses(data: TrainingData, logits: Float32Array) -> Float32Array:
    """Return the loss of the first `len(logits)` validation rows.

    The weights of the primary target are scaled to a mean of 1.
    """
    logits = logits.reshape(len(logits), -1)
    row_count, target_count = logits.shape
    labels, weights = (array[:row_count, :target_count] for array in data.all_validation_targets)
    scales = data.loss_divisors[0] / data.loss_divisors[:target_count]
    weights = weights * scales / weights[:, 0].mean()
    losses: Float32Array = (weights * compute_row_log_losses(labels, logits)).sum(axis=1)
    return losses


def compute_validation_loss(data: TrainingData, logits: Float32Array) -> float:
    return float(compute_validation_row_losses(data, logits).mean(dtype=np.float64))
