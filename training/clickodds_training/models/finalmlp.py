"""FinalMLP (Mao et al. 2023): two MLP streams over gated embeddings, with bilinear fusion."""

import math

import torch
from torch import Tensor, nn

from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.base import Model, build_hidden_layers
from clickodds_training.models.fnn import FNN, HIGH_LEARNING_RATE_PRESET

MAX_HEADS = 4


class FinalMLP(Model):
    name = "finalmlp"
    defaults = {**HIGH_LEARNING_RATE_PRESET, "hidden": (128, 64), "start": "fm-table"}
    search_grid = FNN.search_grid

    def __init__(self, schema: Schema, config: ArchitectureConfig) -> None:
        super().__init__(schema, config)
        input_size, output_size = self.field_count * self.embedding_dim, config.hidden[-1]
        # Without a context field the paper's gates are constant, so they are plain parameters.
        self.gates = nn.Parameter(torch.randn(2, input_size))
        self.streams = nn.ModuleList(build_hidden_layers(input_size, config) for _ in range(2))
        self.output = nn.Linear(2 * output_size, 1, bias=False)
        head_count = math.gcd(output_size, MAX_HEADS)
        head_size = output_size // head_count
        self.heads = nn.Parameter(torch.zeros(head_count, head_size, head_size))

    def forward(self, embeddings: Tensor) -> Tensor:
        inputs, gates = embeddings.flatten(1), 2 * torch.sigmoid(self.gates)
        first, second = (stream(inputs * gates[index]) for index, stream in enumerate(self.streams))
        # Each head fuses one slice of the two streams' outputs, [batch_size, output_size].
        bilinear = (first @ torch.block_diag(*self.heads) * second).sum(1)  # type: ignore[no-untyped-call]
        logits: Tensor = self.output(torch.cat([first, second], 1)).squeeze(1) + bilinear
        return self.bias + logits
