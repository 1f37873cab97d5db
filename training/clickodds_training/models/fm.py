"""The factorization machine (Rendle 2010): equation 6 of Zhang, Du and Wang 2016."""

from torch import Tensor

from clickodds_training.models.base import Model
from clickodds_training.models.lr import LogisticRegression


def compute_fm_logits(embeddings: Tensor) -> Tensor:
    """Sum the fields' linear weights and the pairwise inner products of their latent vectors."""
    weights, vectors = embeddings[:, :, 0], embeddings[:, :, 1:]
    interactions = (vectors.sum(1).square().sum(1) - vectors.square().sum((1, 2))) / 2
    return weights.sum(1) + interactions


class FactorizationMachine(Model):
    name = "fm"
    defaults = LogisticRegression.defaults
    search_grid = {
        "fm_prior": (0.0, 0.5, 2.0, 4.0, 8.0, 16.0, 32.0, 128.0),
        "fm_l2": (0.0, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1),
        **LogisticRegression.search_grid,
        "factors": (4, 10, 20, 40),
    }

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.bias + compute_fm_logits(embeddings)
