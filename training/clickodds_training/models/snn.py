"""SNN (Zhang, Du and Wang 2016, section 3.2): a sigmoid layer over one-hot inputs, then an MLP.

The embedding table is the weight matrix of that input layer, which the paper calls the bottom
layer, so the first size in `hidden` is the embedding dimension.
"""

import torch
from torch import Tensor, nn

from clickodds.errors import InputError
from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.base import Dropout, Model, build_hidden_layers


class SNN(Model):
    pooling_mode = "sum"
    defaults = {
        "start": "random",
        "hidden": (32, 64, 32),
        "activation": "relu",
        "dropout": 0.01,
        "learning_rate": 3e-3,
        "table_rate": 0.5,
        "damping": 1.0,
        # Per-occurrence L2 would confine frequent values to the sigmoid's linear region, where
        # they cannot interact.
        "l2": 0.0,
        "prior": 2.0,
        "patience": 8,
    }
    search_grid = {"prior": (0.02, 0.1, 0.5, 2.0, 8.0), "table_rate": (0.05, 0.15, 0.5, 1.5)}

    def __init__(self, schema: Schema, config: ArchitectureConfig) -> None:
        super().__init__(schema, config)
        if config.start != "random":
            raise InputError(
                f"{config.model} cannot be initialized from an FM; remove start = {config.start!r}"
            )
        self.embedding_dim = config.hidden[0]
        self.bottom_bias = nn.Parameter(torch.zeros(self.embedding_dim))
        self.dropout = Dropout(config.dropout)
        mlp_config = config.model_copy(update={"hidden": config.hidden[1:]})
        self.hidden = build_hidden_layers(self.embedding_dim, mlp_config)
        self.output = nn.Linear(config.hidden[-1], 1, bias=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        activations = torch.sigmoid(embeddings.flatten(1) + self.bottom_bias)  # Equation 10
        # Centering only reparameterizes the next layer's bias, and speeds up early training.
        logits: Tensor = self.output(self.hidden(self.dropout(activations - 0.5)))
        return self.bias + logits.squeeze(1)


class SNNWithRBM(SNN):
    name = "snn-rbm"
    defaults = {**SNN.defaults, "pretraining": ("rbm",)}


class SNNWithDAE(SNN):
    name = "snn-dae"
    defaults = {**SNN.defaults, "pretraining": ("dae",)}
