"""The torch module that is exported as a bundle's ONNX graph."""

from collections.abc import Sequence
from itertools import accumulate
from typing import cast

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from clickodds.artifacts.manifest import Calibration, DataSummary
from clickodds.artifacts.position_effects import PositionEffects
from clickodds.inference.history_inputs import ATTENTION_OUTPUT, HISTORY_INPUT, SIGNALS_INPUT
from clickodds.inference.onnx_session import (
    COUNTS_INPUT,
    DENSE_INPUT,
    EMBEDDINGS_INPUT,
    PROBABILITY_OUTPUT,
)
from clickodds.schema.fields import Schema
from clickodds_training.data.history_batches import ITEM_INDICES_INPUT
from clickodds_training.export.onnx_export import export_onnx
from clickodds_training.models.attention import MeanAttention
from clickodds_training.models.base import Model
from clickodds_training.models.ensemble import Ensemble


class PositionLayer(nn.Module):
    """Looks up the `PositionEffects` of each row, by the index among its dense values."""

    negated_offsets: Tensor
    factors: Tensor

    def __init__(self, schema: Schema, effects: PositionEffects) -> None:
        super().__init__()
        self.dense_count, self._dense_index = schema.dense_count, schema.position_dense_index
        self.register_buffer("negated_offsets", -torch.tensor(effects.offsets).squeeze(1))
        self.register_buffer("factors", torch.tensor(effects.factors).squeeze(1))

    def forward(self, negated_logits: Tensor, dense: Tensor) -> Tensor:
        values = dense[..., self._dense_index].flatten()
        indices = torch.where(values.isnan(), len(self.factors) - 1, values).long()
        odds = torch.exp(negated_logits + self.negated_offsets.index_select(0, indices))
        return (self.factors.index_select(0, indices) / (1 + odds)).clamp(max=1)


def create_position_layer(schema: Schema, summary: DataSummary) -> PositionLayer | None:
    return PositionLayer(schema, summary.position) if summary.position else None


class ExportModule(nn.Module):
    """Maps pooled embeddings of the ensemble's concatenated table to calibrated probabilities."""

    scales: Tensor
    offsets: Tensor

    def __init__(
        self,
        ensemble: Ensemble,
        calibrations: Sequence[Calibration],
        funnel: bool = False,
        position: PositionLayer | None = None,
    ) -> None:
        super().__init__()
        self._target_count, self._funnel = ensemble.target_count, funnel
        self._pooling_mode = ensemble.pooling_mode
        self._members = [member.model for member in ensemble.members]
        self.models = nn.ModuleList(self._members)  # Registers the parameters, but is untyped.
        # The member weights and the sigmoid's negation are folded into the calibration constants.
        scales = -ensemble.target_weights * [each.scale for each in calibrations]
        offsets = -np.array([each.offset for each in calibrations])
        self.register_buffer("scales", torch.from_numpy(scales).float())
        self.register_buffer("offsets", torch.from_numpy(offsets).float())
        self._position = position
        self.eval()

    def forward(
        self,
        embeddings: Tensor,
        history: Tensor | None = None,
        signals: Tensor | None = None,
        **row_inputs: Tensor,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the probabilities, and with a history also attention weights.

        They are [row_count] for one target, and [row_count, target_count] for several.

        Args:
            embeddings: [row_count, field_count or 1, embedding_dim]. With H histories of N events
                and C candidates each, it is [H, C, field_count, embedding_dim].
            history: [H, N, item_field_count, embedding_dim].
            signals: [H, N, signal_count].
            row_inputs: The counts and dense values, with the same leading axes as `embeddings`.
        """
        dims = [model.embedding_dim for model in self._members]
        slices = (
            list(torch.split(embeddings, dims, embeddings.ndim - 1))
            if len(dims) > 1
            else [embeddings]
        )
        if history is None or signals is None:
            return self._compute_probabilities(
                self._compute_logits(self._members, slices, row_inputs), row_inputs
            )
        model = cast(MeanAttention, self._members[0])
        keys_and_values = model.project_keys_and_values(history[..., : dims[0]])
        logits, weights = model.attend(slices[0], *keys_and_values, signals)
        other_logits = self._compute_logits(
            self._members[1:],
            [member_slice.flatten(0, 1) for member_slice in slices[1:]],
            {name: tensor.flatten(0, 1) for name, tensor in row_inputs.items()},
        )
        probabilities = self._compute_probabilities(
            [logits.flatten(0, 1), *other_logits], row_inputs
        )
        return probabilities, weights.mean(2).flatten(0, 1)

    def to_onnx(self, example: dict[str, Tensor]) -> onnx.ModelProto:
        """Export by tracing `example`, the result of `build_model_inputs` for one row."""
        rows = [0, 0, 0]  # The exporter silently makes an axis of size 1 static.
        uses_counts = any(model.uses_counts for model in self._members)
        names = (
            (EMBEDDINGS_INPUT, COUNTS_INPUT, DENSE_INPUT) if uses_counts else (EMBEDDINGS_INPUT,)
        )
        inputs = {name: example[name][rows] for name in names if name in example}
        if self._position:
            inputs[DENSE_INPUT] = torch.zeros(len(rows), self._position.dense_count)
        if HISTORY_INPUT not in example:
            dynamic_axes = [{0: torch.export.Dim("batch")}] * len(inputs)
            return export_onnx(self, inputs, dynamic_axes, [PROBABILITY_OUTPUT])
        histories, candidates = torch.export.Dim("histories"), torch.export.Dim("candidates")
        dynamic_axes = [{0: histories, 1: candidates}] * len(inputs) + [{0: histories}] * 2
        inputs = {name: tensor[:, None][:, [0, 0]] for name, tensor in inputs.items()}
        inputs[HISTORY_INPUT] = example[HISTORY_INPUT][example[ITEM_INDICES_INPUT][rows]]
        inputs[SIGNALS_INPUT] = example[SIGNALS_INPUT][rows]
        return export_onnx(self, inputs, dynamic_axes, [PROBABILITY_OUTPUT, ATTENTION_OUTPUT])

    def _compute_logits(
        self, models: list[Model], slices: list[Tensor], row_inputs: dict[str, Tensor]
    ) -> list[Tensor]:
        logits = []
        for model, embeddings in zip(models, slices, strict=True):
            if model.pooling_mode != self._pooling_mode:
                embeddings = embeddings.sum(1, keepdim=True)
            logits.append(model(embeddings, **(row_inputs if model.uses_counts else {})))
        return logits

    def _compute_probabilities(
        self, member_logits: list[Tensor], row_inputs: dict[str, Tensor]
    ) -> Tensor:
        negated_logits = self.offsets
        for index, logits in enumerate(member_logits):
            if self._target_count > 1 and logits.ndim == 1:
                logits = logits[:, None]  # Its scale is 0 for the secondary targets.
            negated_logits = negated_logits + self.scales[index] * logits
        if self._position:
            probabilities: Tensor = self._position(negated_logits, row_inputs[DENSE_INPUT])
        else:
            # Not torch.sigmoid, because onnxruntime's Sigmoid is imprecise at tiny probabilities.
            probabilities = torch.reciprocal(1 + torch.exp(negated_logits))
        if not self._funnel or self._target_count == 1:
            return probabilities
        # Even after rounding, a factor of at most 1 cannot increase a product.
        return torch.cat(
            list(accumulate(probabilities.chunk(self._target_count, dim=1), torch.mul)), dim=1
        )
