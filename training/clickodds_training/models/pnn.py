"""Inner-product PNN (Qu et al. 2016): an MLP over the embeddings and their pairwise products."""

import torch
from torch import Tensor, nn

from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.base import Model, build_hidden_layers
from clickodds_training.models.fnn import FNN, HIGH_LEARNING_RATE_PRESET


class PNN(Model):
    name = "pnn"
    defaults = {**HIGH_LEARNING_RATE_PRESET, "hidden": (128, 64), "start": "fm-table"}
    search_grid = FNN.search_grid
    pair_indices: Tensor

    def __init__(self, schema: Schema, config: ArchitectureConfig) -> None:
        super().__init__(schema, config)
        rows, columns = torch.triu_indices(self.field_count, self.field_count)
        self.register_buffer("pair_indices", rows * self.field_count + columns, persistent=False)
        input_size = self.field_count * self.embedding_dim + len(self.pair_indices)
        self.hidden = build_hidden_layers(input_size, config)
        self.output = nn.Linear(config.hidden[-1], 1, bias=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        vectors = embeddings[:, :, 1:]  # [batch_size, field_count, factors]
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pair_indices)
        logits: Tensor = self.output(self.hidden(torch.cat([embeddings.flatten(1), products], 1)))
        return self.bias + logits.squeeze(1)
