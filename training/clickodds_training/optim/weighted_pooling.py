"""Weighted mean pooling with learned token weights, expressed as plain mean pooling.

A token with vector v and weight w is stored as [w * v, w - 1]. One division then turns the mean
of such embeddings into the weighted mean of their vectors, so serving needs no other pooling.
"""

import torch
from torch import Tensor

from clickodds_training.optim.adagrad import LookupGradients, RowAdagrad

_LOG_WEIGHT_RANGE = (-4.0, 4.0)


def compute_weighted_mean(pooled: Tensor) -> Tensor:
    """Convert mean-pooled [..., dim + 1] embeddings to weighted means, [..., dim]."""
    return pooled[..., :-1] / (1 + pooled[..., -1:])


class WeightedPoolingOptimizer:
    """Runs `optimizer` in the parameterization (v, log w), which keeps every weight positive."""

    def __init__(self, optimizer: RowAdagrad) -> None:
        self._optimizer, self.accumulators = optimizer, optimizer.accumulators

    def accumulate_gradients(self, lookup_gradients: LookupGradients) -> tuple[Tensor, Tensor]:
        return self._optimizer.accumulate_gradients(lookup_gradients)

    def apply_gradients(self, ids: Tensor, gradients: Tensor) -> None:
        embedding_table, indices = self._optimizer.embedding_table, ids.long()
        embeddings = embedding_table.index_select(0, indices)
        weights = embeddings[:, -1:].add_(1).clone()
        # The chain rule. The last column of `gradients` is the occurrence count.
        gradients[:, -2] = torch.linalg.vecdot(gradients[:, :-1], embeddings)
        gradients[:, :-2] *= weights
        embeddings.div_(weights)[:, -1:] = weights.log()
        embedding_table.index_copy_(0, indices, embeddings)
        self._optimizer.apply_gradients(ids, gradients)
        embeddings = embedding_table.index_select(0, indices)
        weights = embeddings[:, -1:].clamp(*_LOG_WEIGHT_RANGE).exp()
        embeddings.mul_(weights)[:, -1:] = weights - 1
        embedding_table.index_copy_(0, indices, embeddings)
