"""An ensemble: the weighted mean of the logits of one or more models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from clickodds.arrays import Float32Array, Float64Array
from clickodds.features.pooling import PoolingMode
from clickodds_training.data.batches import BatchSource
from clickodds_training.models.state import ModelState


@dataclass(frozen=True)
class Ensemble:
    members: Sequence[ModelState]
    member_weights: Sequence[float] = (1.0,)
    """For the primary target."""
    secondary_weights: Sequence[Sequence[float]] = ((),)
    """[member_count, target_count - 1], 0 for a member that predicts the primary target only."""

    @property
    def target_count(self) -> int:
        return max(member.model.target_count for member in self.members)

    @property
    def target_weights(self) -> Float64Array:
        """[member_count, target_count]"""
        secondary = self.secondary_weights if self.target_count > 1 else ()
        return np.column_stack([self.member_weights, *np.transpose(secondary)])

    @property
    def pooling_mode(self) -> PoolingMode:
        all_sum = all(member.model.pooling_mode == "sum" for member in self.members)
        return "sum" if all_sum else "fields"

    @property
    def history_length(self) -> int:
        """The number of past events per row, or 0. A history model is always the first member."""
        member = self.members[0]
        return member.hyperparameters.history_length if member.model.uses_history else 0

    @property
    def uses_counts(self) -> bool:
        return any(member.model.uses_counts for member in self.members)

    def with_table(self, table: Float32Array) -> "Ensemble":
        """Give each member a copy of its columns of a concatenated table."""
        ends = np.cumsum([member.model.embedding_dim for member in self.members])
        members = [
            replace(member, embedding_table=torch.from_numpy(columns.copy()))
            for member, columns in zip(self.members, np.hsplit(table, ends), strict=False)
        ]
        return replace(self, members=members)

    def concatenate_tables(self) -> Tensor:
        """Join the members' tables column-wise, so that an id still costs one lookup."""
        tables = [member.embedding_table for member in self.members]
        return torch.cat(tables, dim=1) if len(tables) > 1 else tables[0]

    def predict_target_logits(self, source: BatchSource) -> Float32Array:
        """Return [row_count, target_count] logits. A funnel stage's is conditional."""
        logits = np.zeros((len(source), self.target_count), np.float32)
        for member, weights in zip(self.members, self.target_weights, strict=True):
            logits += member.predict_target_logits(source) * weights.astype(np.float32)
        return logits

    def predict_logits(self, source: BatchSource) -> Float32Array:
        """Return the primary target's logits."""
        return self.predict_target_logits(source)[:, 0]

    def count_multiplications(self) -> int:
        """Estimate the cost of a row: one per dense parameter, and two per embedding element."""
        return sum(
            sum(parameter.numel() for parameter in member.model.parameters())
            + 2 * member.model.field_count * member.model.embedding_dim
            for member in self.members
        )
