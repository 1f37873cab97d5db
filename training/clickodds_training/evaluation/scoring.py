"""Scoring files and data frames with a trained model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from clickodds.arrays import Float32Array
from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds.history.event_index import EventIndex
from clickodds.inference.batches import ModelOutputs
from clickodds.inference.history_inputs import HistoryEncoder
from clickodds.inference.predictor import Predictor
from clickodds_training.config.data_settings import ParseOptions
from clickodds_training.data.history_events import read_event_batches
from clickodds_training.evaluation.passthrough import Passthrough
from clickodds_training.io.data_source import ArrowTable
from clickodds_training.io.log_reader import (
    LogInput,
    LogReader,
    TableBatch,
    drop_absent_attributes,
    get_column_roles,
    open_log,
)
from clickodds_training.io.normalization import ColumnRole
from clickodds_training.io.output import is_parquet_path, write_tables
from clickodds_training.preprocessing.planning.openrtb import get_request_mapping
from clickodds_training.threads import map_in_order


class ScoringSummary(NamedTuple):
    row_count: int
    escaped_count: int
    """The number of output cells that were escaped as spreadsheet formulas."""


def open_log_for_model(
    manifest: Manifest,
    data: LogInput,
    parse_options: ParseOptions | None = None,
    history: LogInput = None,
) -> LogReader:
    """Open a log for scoring. Unset `parse_options` default to those used in training."""
    options, training_options = parse_options or ParseOptions(), manifest.reading.spelling
    overrides = {
        "decimal": options.decimal or training_options.decimal,
        "date_order": options.date_order or training_options.date_order,
        "label": options.label if "label" in options.model_fields_set else manifest.label,
        "openrtb": get_request_mapping(manifest.inputs),
    }
    options = options.model_copy(update=overrides)
    log = open_log(data, options, manifest.inputs.columns)
    return log if history is None else replace(log, history_log=open_log(history, options))


def get_model_roles(manifest: Manifest, log: LogReader) -> dict[str, ColumnRole]:
    """Return the roles of the columns that the model reads from `log`."""
    roles = get_column_roles(manifest.inputs, manifest.reading.numeric_ids)
    return drop_absent_attributes(log, roles, manifest.inputs.optional_columns)


def score_batches(
    predictor: Predictor,
    log: LogReader,
    extra_roles: Mapping[str, ColumnRole] = {},
    passthrough_columns: Sequence[str] = (),
) -> Iterator[tuple[TableBatch, Float32Array]]:
    """Yield each batch with its probabilities, in log order.

    The probabilities have a target axis if the model has several targets.
    `batch.table` holds the model's columns and those in `extra_roles`.
    """
    scorer, model_roles = predictor.scorer, get_model_roles(predictor.manifest, log)
    for column in model_roles:
        log.require_column(column, "a model input")
    event_index = None
    if scorer.history is not None:
        event_index = build_event_index(scorer.history, log)
        time_column = scorer.history.event_reader.interaction_schema.time
        if log.has_column(time_column):
            model_roles[time_column] = "time"

    def score_batch(batch: TableBatch) -> tuple[TableBatch, Float32Array]:
        with batch.add_error_location():
            raw_batch = scorer.input_encoder.read_table(batch.table.select(list(model_roles)))
            features = scorer.encode(raw_batch)
        return batch, scorer.predict(predictor.embedding_table, features, event_index).tensor

    batches = log.read_batches({**extra_roles, **model_roles}, passthrough_columns)
    return map_in_order(score_batch, batches)


def build_event_index(history: HistoryEncoder, log: LogReader) -> EventIndex:
    """Events come from `log.history_log`, and from `log` itself if it has a feedback column."""
    reader = history.event_reader
    event_logs = [log.history_log] if log.history_log else []
    if any(map(log.has_column, reader.interaction_schema.feedback)):
        event_logs.append(log)
    batches = chain.from_iterable(read_event_batches(each, reader) for each in event_logs)
    return history.build_event_index(events.drop_unattributed() for _, events in batches)


def append_probabilities(
    table: ArrowTable, probabilities: Float32Array, labels: Sequence[str]
) -> ArrowTable:
    """An existing probability column is renamed, so that two models can be compared."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    new_columns = ModelOutputs.from_tensor(probabilities).to_columns(labels)
    for name in new_columns:
        if (earlier_name := name) in columns:
            while earlier_name in columns:
                earlier_name = f"earlier_{earlier_name}"
            columns[earlier_name] = columns.pop(name)
    return pa.table(columns | new_columns)


def validate_output_path(log: LogReader, output_path: Path) -> None:
    input_paths = log.files + (log.history_log or log).files
    if output_path.exists() and any(map(output_path.samefile, input_paths)):
        raise InputError(f"{output_path} is one of the input files; choose another output path")


def score_to_file(
    predictor: Predictor, log: LogReader, output_path: Path, keep: Sequence[str] | None = None
) -> ScoringSummary:
    """Write each row's passthrough columns and probability."""
    validate_output_path(log, output_path)
    passthrough = Passthrough(log, keep, preserve_types=is_parquet_path(output_path))
    scored_batches = score_batches(predictor, log, passthrough_columns=passthrough.text_columns)
    return _write_batches(predictor.manifest, scored_batches, passthrough, output_path)


def write_probabilities(
    manifest: Manifest, log: LogReader, output_path: Path, probabilities: Float32Array
) -> ScoringSummary:
    """Like `score_to_file`, with given [row_count, target_count] probabilities."""
    passthrough = Passthrough(log, None, preserve_types=is_parquet_path(output_path))

    def attach_probabilities() -> Iterator[tuple[TableBatch, Float32Array]]:
        remaining = probabilities if manifest.targets else probabilities[:, 0]
        for batch in log.read_batches(get_model_roles(manifest, log), passthrough.text_columns):
            yield batch, remaining[: len(batch)]
            remaining = remaining[len(batch) :]

    return _write_batches(manifest, attach_probabilities(), passthrough, output_path)


def _write_batches(
    manifest: Manifest,
    scored_batches: Iterator[tuple[TableBatch, Float32Array]],
    passthrough: Passthrough,
    output_path: Path,
) -> ScoringSummary:
    row_count = 0

    def generate_tables() -> Iterator[ArrowTable]:
        nonlocal row_count
        for batch, probabilities in scored_batches:
            row_count += len(batch)
            table = passthrough.read_columns(batch)
            yield append_probabilities(table, probabilities, manifest.labels)

    escaped_count = write_tables(output_path, generate_tables())
    return ScoringSummary(row_count, escaped_count)
