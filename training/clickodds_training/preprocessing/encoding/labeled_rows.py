"""Reads the encoded rows of a spilled log together with their labels, for counting."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import BoolArray, ByteArray, HashArray, IdArray, Int64Array
from clickodds.kernels.timestamps import MISSING_TIMESTAMP
from clickodds_training.data.targets import mask_unreached_stages
from clickodds_training.io.weights import WeightUnits
from clickodds_training.preprocessing.encoding.bucketizer import Bucketizer
from clickodds_training.preprocessing.encoding.spill import RowMetadata
from clickodds_training.preprocessing.encoding.split import DROPPED, TRAIN, Splitter
from clickodds_training.statistics.counting import Observations
from clickodds_training.threads import map_in_order

Values = TypeVar("Values")
_TIME_SAMPLE_SIZE = 100_000
# A time is an outlier if it lies this fraction of the log's duration beyond its central 98%.
_TIME_MARGIN = 0.05


@dataclass(frozen=True)
class LabeledChunk(Generic[Values]):
    log_indices: Int64Array
    values: Values
    observations: Observations
    train_mask: BoolArray


class LabeledRows:
    """Skips dropped rows, and those that a parent version has already counted."""

    def __init__(
        self,
        splitter: Splitter,
        bucketizer: Bucketizer,
        negative_rate: float,
        train_log_indices: IdArray,
        validation_log_indices: IdArray,
    ) -> None:
        self.train_log_indices = train_log_indices
        """The index in the log of each shuffled training row."""
        self.validation_log_indices = validation_log_indices
        self._splitter, self._bucketizer, self._spilled = splitter, bucketizer, splitter.spilled
        self._negative_rate = negative_rate
        self.target_count = self._spilled.target_count
        self.row_count = self._spilled.row_count
        self.latest_time: int | None = None
        """Milliseconds since the epoch. None unless the log is split by time."""
        if splitter.cutoff_time is not None:
            self._earliest_time, self.latest_time = self._find_time_range()
        self._weight_unit = self._find_weight_unit()

    def iterate_chunks(
        self, transform: Callable[[HashArray], Values]
    ) -> Iterator[LabeledChunk[Values]]:
        """Yield all rows in log order. `transform` maps encoded rows, in several threads."""

        def read_chunk(item: tuple[slice, ByteArray]) -> LabeledChunk[Values]:
            chunk, assignments = item
            metadata = self._spilled.read_metadata(chunk)
            indices = np.flatnonzero((assignments != DROPPED) & ~metadata["learned"])
            return LabeledChunk(
                chunk.start + indices,
                transform(self._bucketizer.read_rows(chunk, indices)),
                self._build_observations(metadata[indices]),
                assignments[indices] == TRAIN,
            )

        return map_in_order(read_chunk, self._splitter.iterate_assignments())

    def read_sample(self, log_indices: Int64Array) -> tuple[HashArray, Observations]:
        """Return the rows at `log_indices`, in that order."""
        order = np.argsort(log_indices)
        sorted_indices = log_indices[order]
        encoded = np.empty((len(order), self._bucketizer.schema.row_width), np.uint64)
        metadata = np.empty(len(order), self._spilled.read_metadata(slice(0, 1)).dtype)
        for chunk, chunk_metadata in self._iterate_metadata():
            start, end = np.searchsorted(sorted_indices, (chunk.start, chunk.stop))
            indices = sorted_indices[start:end] - chunk.start
            encoded[order[start:end]] = self._bucketizer.read_rows(chunk, indices)
            metadata[order[start:end]] = chunk_metadata[indices]
        if (schema := self._bucketizer.schema).position_field:  # No network may read it.
            encoded.view(np.float64)[:, schema.slot_count + schema.position_dense_index] = np.nan
        return encoded, self._build_observations(metadata)

    def select_training_sample(self, max_rows: int) -> Int64Array:
        """Return indices into the shuffled training rows: the first ones, or the latest by time.

        A parent's counts include the rows that it learned, so those rows would see their labels.
        """
        is_learned = self._read_training_column("learned")
        indices = np.flatnonzero(~is_learned | is_learned.all())
        if self.latest_time is None or len(indices) <= max_rows:
            return indices[:max_rows].copy()
        times = self._read_training_column("time")[indices]
        earliest = np.partition(times, -max_rows)[-max_rows]
        later, tied = indices[times > earliest], indices[times == earliest]
        return np.sort(np.concatenate([later, tied[: max_rows - len(later)]]))

    def _find_time_range(self) -> tuple[int, int]:
        """Ignore outliers: decaying to one wrong future time would shrink every stored count."""
        stride, samples, maxima = self.row_count // _TIME_SAMPLE_SIZE + 1, [], []
        for _, metadata in self._iterate_metadata():
            times = metadata["time"]
            samples.append(times[times != MISSING_TIMESTAMP][::stride].copy())
        first, last = np.quantile(np.concatenate(samples), [0.01, 0.99])
        margin = _TIME_MARGIN * (last - first)
        for _, metadata in self._iterate_metadata():
            times = metadata["time"]
            maxima.append(times.max(where=times <= last + margin, initial=MISSING_TIMESTAMP))
        return int(first - margin), int(max(maxima))

    def _find_weight_unit(self) -> float:
        """Return the weight of one impression: 1, or a positive row's mean if any is fractional."""
        units, total, count = WeightUnits(), 0.0, 0
        for _, metadata in self._iterate_metadata():
            units.add_rows(metadata["label"], metadata["weight"])
            weights = metadata["weight"][metadata["label"] > 0]
            total, count = total + weights.sum(dtype=float), count + int((weights > 0).sum())
        return 1.0 if units.are_integers else float(total / count)

    def _read_training_column(self, name: str) -> NDArray[Any]:
        parts = [metadata[name].copy() for _, metadata in self._iterate_metadata()]
        return np.concatenate(parts)[self.train_log_indices]

    def _iterate_metadata(self) -> Iterator[tuple[slice, RowMetadata]]:
        return (
            (chunk, self._spilled.read_metadata(chunk)) for chunk in self._spilled.iterate_chunks()
        )

    def _build_observations(self, metadata: RowMetadata) -> Observations:
        ages = None
        if self.latest_time is not None:  # A row without a timestamp is the oldest.
            times = metadata["time"].clip(self._earliest_time, self.latest_time)
            ages = (self.latest_time - times) / 1000
        return Observations(
            mask_unreached_stages(metadata["labels"], self._spilled.funnel),
            metadata["weight"] * ~metadata["learned"] / self._weight_unit,
            ages,
            self._negative_rate,
            metadata["corrections"],
        )
