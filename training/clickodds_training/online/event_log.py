"""A log's encoded rows and times, spilled to disk so that they can be read in time order."""

import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from clickodds.arrays import Float32Array, Float64Array, Int64Array
from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds.history.events import HistoryQuery
from clickodds.inference.scorer import Scorer
from clickodds.kernels.timestamps import MISSING_TIMESTAMP
from clickodds.learning.events import LabelEvents
from clickodds_training.evaluation.scoring import get_model_roles
from clickodds_training.io.label_times import read_label_times
from clickodds_training.io.log_reader import LogReader
from clickodds_training.io.times import read_times


def read_delayed_label_times(
    manifest: Manifest, log: LogReader, labels: Float32Array
) -> Int64Array | None:
    """Return when each positive occurred, or None if the log's labels are final."""
    delays = manifest.reading.delays
    columns = {manifest.labels.index(label): model.column for label, model in delays.items()}
    if not any(map(log.has_column, columns.values())):
        return None
    chunks, time_format = [], manifest.reading.time_format
    for batch in log.read_batches(dict.fromkeys(columns.values(), "time")):
        with batch.add_error_location():
            chunks.append(read_label_times(batch.table, columns, labels[: len(batch)], time_format))
        labels = labels[len(batch) :]
    times = np.concatenate(chunks)
    return np.maximum.accumulate(times, axis=1) if manifest.funnel else times


class EncodedLog:
    def __init__(self, scorer: Scorer, log: LogReader, time_column: str | None) -> None:
        """`time_column` defaults to the one used in training."""
        self._scorer, self._log, reading = scorer, log, scorer.manifest.reading
        if not (column := time_column or reading.time):
            raise InputError(
                f"version {scorer.manifest.version} was trained without a time column; "
                "name the log's with --time"
            )
        log.require_column(column, "the time of each row; name another with --time")
        self._time_column = column
        with tempfile.TemporaryFile() as file:
            self._records = self._spill_records(file)
        self.times: Int64Array = np.array(self._records["time"])
        """Epoch milliseconds."""

    def select_events(
        self, rows: Int64Array, sequences: Int64Array, increments: Float64Array
    ) -> LabelEvents:
        records = self._records[rows]
        dense = np.ascontiguousarray(records["dense"]) if self._scorer.has_dense else None
        return LabelEvents(sequences, np.ascontiguousarray(records["hashes"]), dense, increments)

    def select_query(self, rows: Int64Array) -> HistoryQuery | None:
        if self._scorer.history is None:
            return None
        return HistoryQuery(self._records["user"][rows], self._records["query_time"][rows])

    def _spill_records(self, file: BinaryIO) -> np.ndarray[Any, Any]:
        for records in self._read_records():
            file.write(records.data)
        file.flush()
        return np.memmap(file, records.dtype, "r").view(np.ndarray)

    def _read_records(self) -> Iterator[np.ndarray[Any, Any]]:
        scorer, column = self._scorer, self._time_column
        schema, reading = scorer.manifest.inputs, scorer.manifest.reading
        roles = get_model_roles(scorer.manifest, self._log)
        if scorer.history and self._log.has_column(schema.required_interaction_schema.time):
            roles[schema.required_interaction_schema.time] = "time"
        is_trained_column = column == reading.time
        time_format = reading.time_format if is_trained_column else "auto"
        time_of_day = reading.time_of_day if is_trained_column else None
        all_roles = {column: "time", **({time_of_day: "verbatim"} if time_of_day else {}), **roles}
        dtype: Any = [
            ("hashes", "u8", (len(scorer.oov_ids),)),
            ("dense", "f4", (schema.dense_count,)),
        ]
        dtype += [("time", "i8", ()), ("user", "u8", ()), ("query_time", "i8", ())]
        for batch in self._log.read_batches(all_roles):  # type: ignore[arg-type]
            records = np.zeros(len(batch), dtype)
            with batch.add_error_location():
                raw_batch = scorer.input_encoder.read_table(batch.table.select(list(roles)))
                records["hashes"], dense, query = scorer.hash_rows(raw_batch)
                records["time"] = read_times(batch.table, column, time_format, time_of_day)
                if (is_missing := records["time"] == MISSING_TIMESTAMP).any():
                    message = "the time is missing, and a backtest orders the rows by it"
                    raise InputError(message, row=int(is_missing.argmax()), field=column)
            if dense is not None:
                records["dense"] = dense
            if query is not None:
                records["user"], records["query_time"] = query.users, query.times
            yield records
