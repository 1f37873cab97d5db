"""DCN-V2 (Wang et al. 2021) in its parallel form: a cross network next to an MLP."""

import torch
from torch import Tensor, nn

from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.base import Model, build_hidden_layers
from clickodds_training.models.fnn import FNN


class DCNv2(Model):
    name = "dcnv2"
    defaults = {"activation": "relu", "hidden": (128, 64)}
    variants, search_grid = FNN.variants, FNN.search_grid

    def __init__(self, schema: Schema, config: ArchitectureConfig) -> None:
        super().__init__(schema, config)
        input_size = self.field_count * self.embedding_dim
        self.cross = nn.ModuleList(
            nn.Linear(input_size, input_size) for _ in range(config.cross_layers)
        )
        self.hidden = build_hidden_layers(input_size, config)
        self.output = nn.Linear(input_size + config.hidden[-1], 1, bias=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        crossed = inputs = embeddings.flatten(1)  # [batch_size, field_count * embedding_dim]
        for layer in self.cross:
            crossed = inputs * layer(crossed) + crossed
        logits: Tensor = self.output(torch.cat([crossed, self.hidden(inputs)], 1))
        return self.bias + logits.squeeze(1)

    def initialize_from_fm(
        self, embedding_table: Tensor, sample_embeddings: Tensor, norm_ratios: Tensor
    ) -> None:
        """Make the first cross layer multiply each factor by half its sum over the other fields."""
        for parameter in (*self.cross.parameters(), self.output.weight):
            parameter.zero_()
        weight, bias = self.cross[0].parameters()
        is_factor = (torch.arange(self.embedding_dim) > 0).float()
        weight.copy_(torch.kron(1 - torch.eye(self.field_count), is_factor.diag()) / 2)
        bias.copy_(-is_factor.repeat(self.field_count))  # Cancels the residual term of a factor.
        self.output.weight[:, : len(bias)] = 1
