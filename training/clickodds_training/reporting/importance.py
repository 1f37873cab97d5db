"""Permutation feature importance on the validation rows."""

from dataclasses import dataclass

import numpy as np

from clickodds.arrays import Int64Array
from clickodds.inference.onnx_session import COUNTS_INPUT, DENSE_INPUT, EMBEDDINGS_INPUT
from clickodds.schema.fields import Schema
from clickodds_training.data.batches import BatchSource, TrainingBatch
from clickodds_training.losses import compute_row_log_losses
from clickodds_training.reporting.sampling import sample_by_class
from clickodds_training.tuning.trained_model import TrainedModel

_TOTAL_ROW_BUDGET = 120_000
_MIN_ROWS_PER_FIELD = 600


@dataclass(frozen=True)
class _PermutedSource:
    """The `rows` of `source`, with one field's inputs copied from `replacement_rows`."""

    source: BatchSource
    rows: Int64Array
    replacement_rows: Int64Array
    schema: Schema
    field_name: str | None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Int64Array) -> TrainingBatch:
        batch = self.source.take(self.rows[indices])
        if (name := self.field_name) is None:
            return batch
        schema, replacement = self.schema, self.source.take(self.replacement_rows[indices])
        slots, index = schema.get_slots(name), schema.get_field_index(name)
        batch.lookups[EMBEDDINGS_INPUT].ids[:, slots] = replacement.lookups[EMBEDDINGS_INPUT].ids[
            :, slots
        ]
        if COUNTS_INPUT in batch.tensors:
            groups = [field.name == name for field in schema.fields] + [
                name in cross for cross in schema.crosses
            ]
            batch.tensors[COUNTS_INPUT][:, :, groups] = replacement.tensors[COUNTS_INPUT][
                :, :, groups
            ]
        if DENSE_INPUT in batch.tensors:
            columns = slice(
                *np.subtract(schema.dense_offsets[index : index + 2], schema.slot_count)
            )
            batch.tensors[DENSE_INPUT][:, columns] = replacement.tensors[DENSE_INPUT][:, columns]
        return batch


def compute_permutation_importance(trained: TrainedModel) -> dict[str, float]:
    """Compute the relative increase in validation log loss from permuting each field."""
    data = trained.data
    labels, weights = data.validation_targets
    max_rows = max(_TOTAL_ROW_BUDGET // len(data.schema.fields), _MIN_ROWS_PER_FIELD)
    rows_by_class = sample_by_class(labels, max_rows)
    rows = np.concatenate(rows_by_class)
    sample_labels = labels[rows]
    # Weight each row by the inverse of its class's sampling rate.
    class_sizes = np.where(sample_labels, labels.sum(), len(labels) - labels.sum())
    sample_weights = weights[rows] * class_sizes / np.where(sample_labels, *map(len, rows_by_class))
    replacement_rows = np.random.default_rng(trained.seed).integers(len(labels), size=len(rows))

    def compute_loss(field_name: str | None) -> float:
        source = _PermutedSource(data.validation, rows, replacement_rows, data.schema, field_name)
        logits = trained.holdout_ensemble.predict_logits(source)
        # The validation rows are downsampled like the training rows, so no correction applies.
        logits = trained.holdout_calibration.apply(logits, negative_rate=1.0)
        return float(sample_weights @ compute_row_log_losses(sample_labels, logits))

    baseline_loss = max(compute_loss(None), 1e-9)
    return {
        field.name: compute_loss(field.name) / baseline_loss - 1 for field in data.schema.fields
    }
