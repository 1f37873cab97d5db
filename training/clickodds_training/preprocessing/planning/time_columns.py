"""Selects the column that holds the time of each impression, and the fields derived from it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from clickodds.errors import InputError
from clickodds.kernels.timestamps import DAY_MS
from clickodds.schema.fields import Derivation, Field, TimeFormat
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.data_source import (
    ArrowTable,
    ColumnSpec,
    LogError,
    find_column,
    to_snake_case,
)
from clickodds_training.io.labels import LabelReader
from clickodds_training.io.log_reader import LogReader
from clickodds_training.preprocessing.planning.time_samples import (
    TimeSample,
    is_time_of_day_column,
    sample_time_column,
)

# The name patterns are matched against the snake_case form of a column name.
_EVENT_NAME = re.compile(
    r"((event|imp|impression|req|request|log|logged|served|shown|display|exposure|auction|bid"
    r"|server|time|date|stamp|ts|dt|ds|day|hour|at|utc|local|unix|epoch|ms|millis|sec|seconds)_?)+"
)
_ATTRIBUTE_NAME = re.compile(
    r"sign_?up|regist|birth|install|publish|upload|release|launch|expir|updated|modified"
    r"|(^|_)(dob|first|last|prev|previous|since|joined|join|end|until)(_|$)"
    r"|(user|account|item|ad|campaign|creative|product|video)_(created|creation|start)"
)
_DURATION_NAME = re.compile(r"duration|length|elapsed|dwell|watch|spent|time_on|play_?time")
_TIME_OF_DAY_NAME = re.compile(r"time|hour|clock")
_MIN_COVERAGE = 0.5
RAW_TIMESTAMP_REASON = "is a raw timestamp"


@dataclass(frozen=True)
class TimePlan:
    column: str | None = None
    time_format: TimeFormat = "auto"
    time_of_day: str | None = None
    """The column that completes `column`, if that holds dates without a time."""
    specs: Mapping[str, Sequence[ColumnSpec]] = field(default_factory=dict)
    """For each column that holds times, its derived fields or one exclusion reason."""


def plan_time_columns(
    log: LogReader,
    sample: ArrowTable,
    candidates: Sequence[str],
    labels: Sequence[str],
    settings: DataSettings,
) -> TimePlan:
    """Find the time columns among `candidates`, which `sample` contains along with `labels`.

    Raises:
        LogError: Several columns could be the time of the impression, and they disagree.
    """
    declared = settings.time and log.require_column(settings.time)
    samples = {
        name: time_sample
        for name in candidates
        if (time_sample := sample_time_column(log, sample, name, settings, name == declared))
    }
    column = declared or _select_event_time(log, _find_eligible(samples, sample, labels))
    event_time = samples.get(column or "")
    is_date_only = event_time is not None and event_time.is_date_only(log)
    time_of_day_columns = [
        name
        for name in candidates
        if not _DURATION_NAME.search(to_snake_case(name))
        and (is_date_only or _TIME_OF_DAY_NAME.search(to_snake_case(name)))
        and is_time_of_day_column(sample, name)
    ]
    specs: dict[str, Sequence[ColumnSpec]] = dict.fromkeys(samples, (RAW_TIMESTAMP_REASON,))
    for name in time_of_day_columns:
        specs[name] = _derive_fields(name, ["hour"], log.columns) or ["duplicates 'hour'"]
    if not column:
        return TimePlan(specs=specs)
    specs[column] = ["is the time column"]
    if event_time is None:  # A sequence number, for example.
        return TimePlan(column, specs=specs)
    derivations: list[Derivation] = ["weekday"] if is_date_only else ["weekday", "hour"]
    options = {"time_format": event_time.time_format, "utc_offset": event_time.find_utc_offset()}
    fields = _derive_fields(column, derivations, log.columns)
    specs[column] = [each.model_copy(update=options) for each in fields] or specs[column]
    time_of_day = _select_time_of_day(time_of_day_columns) if is_date_only else None
    return TimePlan(column, event_time.time_format, time_of_day, specs)


def _find_eligible(
    samples: Mapping[str, TimeSample], table: ArrowTable, labels: Sequence[str]
) -> list[TimeSample]:
    """Exclude the timestamps whose presence depends on the label, such as the time of a click."""
    class_masks = [np.ones(len(table), np.bool_)]
    for label in labels:
        with suppress(InputError):  # The encoding pass reports an invalid label with its location.
            values = LabelReader(label, allow_missing=True)(table)
            class_masks += [mask for mask in (values == 0, values == 1) if mask.any()]

    def is_eligible(sample: TimeSample) -> bool:
        coverage = [sample.present_mask[mask].mean() for mask in class_masks]
        is_event_name = _EVENT_NAME.fullmatch(to_snake_case(sample.column))
        return bool(min(coverage) > _MIN_COVERAGE * (max(coverage) if is_event_name else 1))

    return list(filter(is_eligible, samples.values()))


def _select_event_time(log: LogReader, eligible: Sequence[TimeSample]) -> str | None:
    names = {sample.column: to_snake_case(sample.column) for sample in eligible}
    # A time that describes the user or the item qualifies only as the log's sort key.
    candidates = [each for each in eligible if not _ATTRIBUTE_NAME.search(names[each.column])]
    candidates = candidates or [each for each in eligible if each.is_sorted]
    by_name = [each for each in candidates if _EVENT_NAME.fullmatch(names[each.column])]
    by_name = [each for each in by_name if names[each.column] == "timestamp"] or by_name
    by_order = [each for each in candidates if each.is_sorted]
    finalists = [each for each in by_name if each.is_sorted] or by_name + by_order or candidates
    if not finalists:
        return None
    if not all(map(finalists[0].agrees_with, finalists)):
        columns = " or ".join(dict.fromkeys(repr(each.column) for each in finalists))
        raise LogError(
            f"{log.name}: the time of the impression could be {columns}; specify which with --time"
        )

    def get_precision(sample: TimeSample) -> tuple[bool, bool, bool, int]:
        has_time_of_day = len(np.unique(sample.present_times % DAY_MS)) > 1
        is_local = sample.find_utc_offset() is not None
        return has_time_of_day, is_local, sample in finalists, len(np.unique(sample.times))

    return max(filter(finalists[0].agrees_with, candidates), key=get_precision).column


def _select_time_of_day(columns: Sequence[str]) -> str | None:
    matches = [name for name in columns if _EVENT_NAME.fullmatch(to_snake_case(name))] or columns
    return matches[0] if len(matches) == 1 else None


def _derive_fields(
    column: str, derivations: Sequence[Derivation], columns: Sequence[str]
) -> list[Field]:
    """Return the derived fields, except those that the log already has as columns."""
    other_columns = [name for name in columns if name != column]
    return [
        Field(name=f"{column}_{name}", source=column, derive=name)
        for name in derivations
        if not (find_column(name, other_columns) or f"{column}_{name}" in other_columns)
    ]
