"""Makes a row whose values are all unseen score the base rate.

The statistics network must extrapolate to zero counts in every field, and feature dropout gives
it too few such rows in a short fit.
"""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor

from clickodds.arrays import Int64Array
from clickodds.artifacts.manifest import FieldStatistics
from clickodds.features.vocabulary import get_oov_id
from clickodds.inference.onnx_session import EMBEDDINGS_INPUT
from clickodds_training.data.batches import BatchSource, TrainingBatch
from clickodds_training.data.training_data import TrainingData
from clickodds_training.models.ensemble import Ensemble
from clickodds_training.models.state import ModelState
from clickodds_training.trainer.calibration import Calibrations, apply_calibrations

# The OOV embedding of a field with more unseen values is trained on real rows, and is not changed.
MAX_UNSEEN_RATE = 0.01
# The correction is limited to this many logits per field, so one unseen value stays neutral.
MAX_SHIFT_PER_FIELD = 0.1
_NEWTON_STEPS, _RIDGE = 4, 1e-3


class _UnseenRow:
    """A `BatchSource` of one row."""

    def __init__(self, source: BatchSource) -> None:
        self._source = source

    def __len__(self) -> int:
        return 1

    def take(self, indices: Int64Array) -> TrainingBatch:
        batch = self._source.take(indices)
        batch.replace_rows_with_oov(indices)
        return batch


def calibrate_unseen_row(
    ensemble: Ensemble,
    calibrations: Calibrations,
    data: TrainingData,
    field_statistics: Mapping[str, FieldStatistics],
) -> None:
    """Move the statistics network's OOV embeddings in place, by the least that is needed."""
    calendar_fields = {field.name for field in data.partial_calendar_fields}
    field_indices = [
        index
        for index, field in enumerate(data.schema.fields)
        if field_statistics[field.name].unseen <= MAX_UNSEEN_RATE
        and field.name not in calendar_fields
    ]
    row, max_shift = _UnseenRow(data.validation), MAX_SHIFT_PER_FIELD * len(field_indices)
    for state, weights in zip(ensemble.members, ensemble.target_weights, strict=True):
        if state.model.uses_counts and field_indices:
            logits = apply_calibrations(calibrations, ensemble.predict_target_logits(row), 1)[0]
            shifts = logit(data.base_rates[: len(logits)]) - logits
            gains = np.maximum(weights * [each.scale for each in calibrations], 1e-6)
            member_shifts = np.clip(shifts / gains, -max_shift, max_shift)
            _shift_logits(state, row, field_indices, torch.from_numpy(member_shifts).float())


def _shift_logits(
    state: ModelState, row: BatchSource, field_indices: list[int], shifts: Tensor
) -> None:
    """Add `shifts` to the logits of `row` by least-norm Newton steps, as far as they improve it."""
    targets = torch.from_numpy(state.predict_target_logits(row)[0]) + shifts
    inputs = state.build_inputs(row.take(np.arange(1)))
    embeddings, indices = inputs.pop(EMBEDDINGS_INPUT), torch.tensor(field_indices)

    def compute_errors(steps: Tensor) -> Tensor:
        logits: Tensor = state.model(embeddings.index_add(1, indices, steps[None]), **inputs)
        return logits.reshape(-1) - targets

    steps = torch.zeros(len(indices), state.model.embedding_dim)
    for _ in range(_NEWTON_STEPS):
        jacobian = torch.func.jacrev(compute_errors)(steps).detach().flatten(1)
        errors = compute_errors(steps).detach()
        gram = jacobian @ jacobian.T + _RIDGE * torch.eye(len(errors))
        proposal = steps - (torch.linalg.solve(gram, errors) @ jacobian).view_as(steps)
        if compute_errors(proposal).norm() < errors.norm():
            steps = proposal
    state.embedding_table[indices + get_oov_id(0)] += steps
