"""User-item models: steps 1 to 3 of the ablation in "SNA Hackathon 2019: we complicate
architecture - we simplify features". Steps 4 and 5 are in attention.py.

As in an FM, an embedding is a linear weight followed by a latent vector.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from clickodds.errors import InputError
from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.base import Model, SearchGrid, build_hidden_layers


class UserItemModel(Model):
    """The base of models that require a user field and an item field."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "start": "random",
        "factors": 8,
        "hidden": (64,),
        "activation": "relu",
        "dropout": 0.1,
        "learning_rate": 8e-3,
        "table_rate": 0.2,
        "damping": 1.0,
        "l2": 0.0,
        "prior": 3.0,
        "init_scale": 0.05,
    }
    search_grid: ClassVar[SearchGrid] = {"prior": (15.0, 3.0, 0.6, 0.1)}
    embedding_mask: Tensor

    def __init__(self, schema: Schema, config: ArchitectureConfig, target_count: int = 1) -> None:
        super().__init__(schema, config, target_count)
        if schema.feed is None:
            raise InputError(f"the model {self.name!r} needs --user and --item")
        names = [field.name for field in schema.fields]
        self.user_index = names.index(schema.feed.user)
        self.item_index = names.index(schema.feed.item)
        self.user_dropout = config.user_dropout
        field_sizes = dict(config.field_sizes)
        if unknown_names := field_sizes.keys() - names:
            raise InputError(
                f"field_sizes names {min(unknown_names)!r}, but the fields are {', '.join(names)}"
            )
        self.embedding_dim = 1 + max([config.factors, *field_sizes.values()])
        # The table has one `embedding_dim`, so a field with a smaller size uses a prefix of it.
        mask = torch.zeros(self.field_count, self.embedding_dim)
        for index in self.get_input_field_indices():
            mask[index, : 1 + field_sizes.get(names[index], config.factors)] = 1
        self.register_buffer("embedding_mask", mask, persistent=False)

    def get_input_field_indices(self) -> Sequence[int]:
        return self.user_index, self.item_index

    def mask_embeddings(self, embeddings: Tensor) -> Tensor:
        """Zero the unused dimensions. `embeddings` has all fields, or the trailing item fields."""
        return embeddings * self.embedding_mask[-embeddings.shape[-2] :]

    def apply_user_dropout(self, embeddings: Tensor) -> Tensor:
        """Mask `embeddings`, and in training zero random users, to handle cold-start users."""
        masked = self.mask_embeddings(embeddings)
        if not self.training:
            return masked
        keep = masked.new_ones(*masked.shape[:-1], 1)
        keep[..., self.user_index, :].bernoulli_(1 - self.user_dropout)
        return masked * keep


class MatrixFactorization(UserItemModel):
    """Step 1: the inner product of the user and item vectors, plus a bias for each."""

    name = "mf"

    def forward(self, embeddings: Tensor) -> Tensor:
        embeddings = self.apply_user_dropout(embeddings)
        user, item = embeddings[:, self.user_index], embeddings[:, self.item_index]
        return self.bias + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)


class UserItemMLP(UserItemModel):
    """Step 2: an MLP over the user and item embeddings, whose dimensions may differ."""

    name = "perceptron"
    predicts_all_targets = True

    def __init__(
        self,
        schema: Schema,
        config: ArchitectureConfig,
        target_count: int = 1,
        extra_input_size: int = 0,
    ) -> None:
        super().__init__(schema, config, target_count)
        self.hidden = build_hidden_layers(self.embedding_mask.numel() + extra_input_size, config)
        self.output = nn.Linear(config.hidden[-1], target_count, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.compute_logits(self.apply_user_dropout(embeddings))

    def compute_logits(self, embeddings: Tensor, *extra_inputs: Tensor) -> Tensor:
        """Apply the MLP to masked `embeddings` and `extra_inputs`, each [batch_size, size]."""
        hidden = self.hidden(torch.cat([embeddings.flatten(1), *extra_inputs], dim=1))
        logits = nn.functional.linear(hidden, self.output.weight, self.bias)
        linear_term = embeddings[:, :, 0].sum(1)
        if self.target_count == 1:
            return logits.squeeze(1) + linear_term
        # The linear weight of an embedding belongs to the primary target.
        return logits + nn.functional.pad(linear_term[:, None], (0, self.target_count - 1))


class AllFieldsMLP(UserItemMLP):
    """Step 3: adds all other fields. A text field is the mean of its tokens' embeddings."""

    name = "perceptron-features"

    def get_input_field_indices(self) -> Sequence[int]:
        return range(self.field_count)
