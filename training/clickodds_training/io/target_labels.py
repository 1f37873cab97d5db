"""Reading the labels of several targets, any of which may be unknown on a row."""

from collections.abc import Sequence

import numpy as np

from clickodds.arrays import Float32Array
from clickodds.errors import InputError
from clickodds_training.io.data_source import ArrowTable
from clickodds_training.io.labels import LabelReader


class TargetLabelReader:
    """Use one instance per pass. Unless `allow_missing` is set, an empty label is an error."""

    def __init__(self, columns: Sequence[str], funnel: bool, allow_missing: bool) -> None:
        self._readers = [LabelReader(column, allow_missing) for column in columns]
        self._funnel = funnel

    def __call__(self, table: ArrowTable) -> Float32Array:
        """Return [row_count, target_count] labels: 0, 1, or NaN where unknown.

        In a funnel, a negative implies the later labels, and a positive the earlier ones.
        """
        labels = np.column_stack([read_labels(table) for read_labels in self._readers])
        if not self._funnel:
            return labels
        is_negative = np.logical_or.accumulate(labels == 0, axis=1)
        if (contradictions := is_negative & (labels == 1)).any():
            row, stage = np.argwhere(contradictions)[0].tolist()
            earlier_column = self._readers[is_negative[row].argmax()].column
            message = (
                f"the label is positive but {earlier_column!r} is not, which contradicts the funnel"
            )
            raise InputError(message, row=row, field=self._readers[stage].column)
        labels[np.logical_or.accumulate(labels[:, ::-1] == 1, axis=1)[:, ::-1]] = 1
        labels[is_negative] = 0
        return labels
