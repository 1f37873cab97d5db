"""Logistic regression (Richardson et al. 2007): one weight per feature value."""

from torch import Tensor

from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.base import Model


class LogisticRegression(Model):
    name = "lr"
    pooling_mode = "sum"
    defaults = {"damping": 0.1, "init_scale": 0.03}
    search_grid = {
        "fm_rate": (0.0125, 0.025, 0.05, 0.1, 0.2, 0.4),
        "linear_prior": (0.25, 1.0, 4.0, 16.0, 64.0),
    }

    def __init__(self, schema: Schema, config: ArchitectureConfig) -> None:
        super().__init__(schema, config)
        self.embedding_dim = 1

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.bias + embeddings.flatten()  # [batch_size, 1, 1]: pooling summed the weights
