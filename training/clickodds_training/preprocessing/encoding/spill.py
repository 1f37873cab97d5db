"""Parses a log in one pass, and spills each row's hashes, label, weight and time to disk."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from clickodds.arrays import Float32Array, HashArray, Int64Array
from clickodds.features.encoder import Encoder
from clickodds.schema.fields import Schema
from clickodds_training.data.targets import mask_unreached_stages
from clickodds_training.io.data_source import ArrowTable
from clickodds_training.io.label_times import read_label_times
from clickodds_training.io.labels import read_weights
from clickodds_training.io.log_reader import LogReader, TableBatch
from clickodds_training.io.numbers import parse_field_numbers
from clickodds_training.io.sampling import SystematicSampler
from clickodds_training.io.target_labels import TargetLabelReader
from clickodds_training.io.times import read_times
from clickodds_training.preprocessing.planning.feature_plan import FeaturePlan
from clickodds_training.preprocessing.profiling.sketch import LogSketch
from clickodds_training.threads import map_in_order

RowMetadata = np.ndarray[Any, Any]
"""A structured array with one element of `_create_metadata_dtype` per row."""

_HASHES_FILE, _METADATA_FILE = "hashes", "row_metadata"
_CHUNK_BYTES = 8 << 20
_RAW_SAMPLE_SIZE = 2048


def _create_metadata_dtype(target_count: int, has_label_times: bool) -> np.dtype[Any]:
    fields: list[Any] = [
        ("time", np.int64),
        ("label", np.float32),  # The class by which rows are split: the primary label, or 0.
        ("labels", np.float32, (target_count,)),  # NaN is unknown.
        ("weight", np.float32),
        ("count", np.float32),  # The number of observations that the row stands for.
        ("log_weight", np.float32),  # The weight in the log, or 0 in a copy of an expanded row.
        ("learned", np.bool_),  # Whether the parent of a warm start may have learned the row.
        ("held_out", np.bool_),  # For an expanded row, whether a random split validates on it.
        ("revisited", np.bool_),  # Whether the parent learned the row while it was immature.
        ("corrections", np.float32, (target_count,)),  # Weight factors for delay and position.
    ]
    if has_label_times:
        fields.append(("label_times", np.int64, (target_count,)))
    return np.dtype(fields, align=True)


@dataclass(frozen=True)
class SpilledLog:
    """The files are never written through a memory map, which raises SIGBUS on a full disk."""

    directory: Path
    row_width: int
    row_count: int
    raw_sample: ArrowTable
    """A systematic sample of the raw rows, restricted to the schema's columns."""
    sample_indices: Int64Array
    """The index in the log of each row of `raw_sample`."""
    target_count: int = 1
    funnel: bool = False
    has_label_times: bool = False
    selected_columns: Int64Array | None = None
    """The columns of an encoded row that `read_hashes` returns. None selects all."""
    is_expanded: bool = False
    """Whether weighted rows were replaced by several rows each."""
    has_new_rows: bool = True
    """False if a warm start has too few rows that its parent has not learned."""
    hashes_file: str = _HASHES_FILE
    metadata_file: str = _METADATA_FILE

    def exclude_columns(self, columns: Collection[str], schema: Schema) -> "SpilledLog":
        """Return a view without `columns`, which avoids parsing the log again."""
        names = [field.name for field in schema.fields if field.column not in columns]
        indices = np.sort(np.concatenate([schema.get_row_columns(name) for name in names]))
        if self.selected_columns is not None:
            indices = self.selected_columns[indices]
        raw_sample = self.raw_sample.drop_columns(list(columns))
        return replace(self, raw_sample=raw_sample, selected_columns=indices)

    def iterate_chunks(self) -> Iterator[slice]:
        chunk_size = max(_CHUNK_BYTES // (8 * self.row_width), 1)
        for start in range(0, self.row_count, chunk_size):
            yield slice(start, min(start + chunk_size, self.row_count))

    def _map_chunk(self, name: str, dtype: np.dtype[Any], chunk: slice) -> Any:
        count, offset = chunk.stop - chunk.start, chunk.start * dtype.itemsize
        return np.memmap(self.directory / name, dtype, "c", offset, count).view(np.ndarray)

    def read_hashes(self, chunk: slice) -> HashArray:
        """Return encoded rows. The slot of an unfitted numeric field holds raw float64 bits."""
        row_dtype = np.dtype((np.uint64, (self.row_width,)))
        hashes: HashArray = self._map_chunk(self.hashes_file, row_dtype, chunk)
        return (
            hashes if self.selected_columns is None else hashes.take(self.selected_columns, axis=1)
        )

    def read_metadata(self, chunk: slice) -> RowMetadata:
        dtype = _create_metadata_dtype(self.target_count, self.has_label_times)
        metadata: RowMetadata = self._map_chunk(self.metadata_file, dtype, chunk)
        return metadata

    def read_stage_labels(self, chunk: slice) -> Float32Array:
        """Return the [row_count, target_count] labels that are learned. NaN is unknown."""
        return mask_unreached_stages(self.read_metadata(chunk)["labels"], self.funnel)

    def replace_metadata(self, chunks: Iterable[RowMetadata]) -> "SpilledLog":
        """Return the same rows with other metadata. This object stays valid."""
        name = f"{self.metadata_file}.next"
        with (self.directory / name).open("wb") as file:
            file.writelines(metadata.data for metadata in chunks)
        return replace(self, metadata_file=name)

    def mark_all_learned(self) -> "SpilledLog":
        def mark_chunk(chunk: slice) -> RowMetadata:
            metadata = self.read_metadata(chunk)
            metadata["learned"], metadata["log_weight"] = True, 0
            return metadata

        marked = self.replace_metadata(map(mark_chunk, self.iterate_chunks()))
        return replace(marked, has_new_rows=False)

    def replace_rows(self, chunks: Iterable[tuple[HashArray, RowMetadata]]) -> "SpilledLog":
        """Return a log of other rows with the same slots. This object stays valid."""
        hashes_name, metadata_name = f"{self.hashes_file}.next", f"{self.metadata_file}.next"
        row_count = 0
        with (
            (self.directory / hashes_name).open("wb") as hashes_file,
            (self.directory / metadata_name).open("wb") as metadata_file,
        ):
            for hashes, metadata in chunks:
                hashes_file.write(hashes.data)
                metadata_file.write(metadata.data)
                row_count += len(metadata)
        return replace(
            self, row_count=row_count, hashes_file=hashes_name, metadata_file=metadata_name
        )

    def delete_files(self) -> None:
        for name in (_HASHES_FILE, _METADATA_FILE):
            for path in self.directory.glob(f"{name}*"):
                path.unlink()


def spill_log(log: LogReader, plan: FeaturePlan, directory: Path, sketch: LogSketch) -> SpilledLog:
    """The same pass adds the raw text of `sketch.columns` to `sketch`."""
    schema, target_count = plan.schema, len(plan.labels)
    read_labels = TargetLabelReader(plan.labels, plan.funnel, allow_missing=target_count > 1)
    time_columns = plan.label_times | plan.detected_label_times
    dtype = _create_metadata_dtype(target_count, bool(time_columns))
    encoder = Encoder(schema, plan.lookup_tables)
    feature_columns = [name for name in schema.columns if name not in plan.joined_columns]

    def encode_batch(batch: TableBatch) -> tuple[ArrowTable, HashArray, RowMetadata]:
        table, metadata = batch.table, np.zeros(len(batch), dtype)
        with batch.add_error_location():
            metadata["labels"] = labels = read_labels(table)
            metadata["label"] = labels[:, 0] == 1
            metadata["weight"] = read_weights(table, plan.weight) if plan.weight else 1
            metadata["log_weight"], metadata["count"] = metadata["weight"], metadata["weight"] > 0
            if plan.time:
                metadata["time"] = read_times(table, plan.time, plan.time_format, plan.time_of_day)
            metadata["corrections"] = 1
            if time_columns:
                metadata["label_times"] = read_label_times(
                    table, time_columns, labels, plan.time_format, strict=bool(plan.label_times)
                )
            table = table.select(feature_columns)
            hashes = encoder.hash_batch(encoder.read_table(table))
        sketch.add_table(batch.passthrough)
        for index in plan.unfitted_indices:
            numbers = parse_field_numbers(table, schema.fields[index])
            hashes[:, schema.slot_offsets[index]] = numbers.view(np.uint64)
        return table, hashes, metadata

    sampler = SystematicSampler(_RAW_SAMPLE_SIZE)
    with (
        (directory / _HASHES_FILE).open("wb") as hashes_file,
        (directory / _METADATA_FILE).open("wb") as metadata_file,
    ):
        batches = log.read_batches(plan.column_roles, sketch.columns)
        for table, hashes, metadata in map_in_order(encode_batch, batches):
            hashes_file.write(hashes.data)
            metadata_file.write(metadata.data)
            sampler.add(table)
    return SpilledLog(
        directory=directory,
        row_width=schema.row_width,
        row_count=sampler.rows_seen,
        raw_sample=sampler.get_table(),
        sample_indices=sampler.get_row_indices(),
        target_count=target_count,
        funnel=plan.funnel,
        has_label_times=bool(time_columns),
    )
