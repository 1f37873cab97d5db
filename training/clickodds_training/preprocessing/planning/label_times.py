"""Extends a plan with the label time columns: those that an option names, or that look like one."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds.kernels.timestamps import MISSING_TIMESTAMP
from clickodds.schema.log_columns import is_logged_column
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.data_source import find_column, to_snake_case
from clickodds_training.io.label_times import (
    MAX_EARLY_MS,
    parse_times,
    resolve_label_time_columns,
)
from clickodds_training.io.log_reader import LogReader
from clickodds_training.io.normalization import ColumnRole
from clickodds_training.io.target_labels import TargetLabelReader
from clickodds_training.io.times import read_times
from clickodds_training.preprocessing.planning.feature_plan import (
    FeaturePlan,
    create_conflict_error,
)
from clickodds_training.preprocessing.planning.time_columns import RAW_TIMESTAMP_REASON

_TIME_NAME = re.compile(r"time|date|stamp|(^|_)(ts|dt|at|on)$")
_SAMPLE_ROW_COUNT = 30_000
# A label's time is present on most of its positives, and on few other rows.
_MIN_POSITIVE_COVERAGE, _MIN_PRECISION = 0.8, 0.5


def exclude_label_times(settings: DataSettings, log: LogReader) -> DataSettings:
    """Return settings in which no label time can become a feature or the impression's time."""
    columns = [
        log.require_column(name, "named in --label-time") for name in settings.label_time.values()
    ]
    return settings.model_copy(update={"ignore": (*settings.ignore, *columns)})


def _resolve_columns(
    log: LogReader, settings: DataSettings, labels: tuple[str, ...], previous: Manifest | None
) -> dict[int, str]:
    """Map target indices to columns. A warm start inherits those that no option names."""
    columns = resolve_label_time_columns(log, settings.label_time, labels)
    for target, label in enumerate(previous.labels if previous else ()):
        if previous and (stored := previous.reading.delays.get(label)):
            window = settings.label_window
            if window and window.total_seconds() != stored.window:
                raise InputError("a warm start cannot change --label-window")
            if target not in columns:
                columns[target] = log.require_column(stored.column, f"the time of {label!r}")
    if not columns and (settings.label_window or settings.as_of):
        raise InputError("--label-window and --as-of need --label-time LABEL=COLUMN")
    return columns


def add_label_times(
    plan: FeaturePlan, log: LogReader, settings: DataSettings, previous: Manifest | None
) -> FeaturePlan:
    columns = _resolve_columns(log, settings, plan.labels, previous)
    for column in columns.values():
        if column in (plan.time, *plan.labels, *plan.schema.columns):
            raise create_conflict_error(column)
    if plan.time is None:
        if columns:
            raise InputError("--label-time needs the time of each impression; set it with --time")
        return plan
    detected = _detect_label_times(plan, log, settings, columns)
    reasons = {
        column: f"is the time of the label {plan.labels[target]!r}"
        for target, column in (detected | columns).items()
    }
    if not reasons:
        return plan
    if reasons.keys() & set(plan.schema.columns):
        plan = plan.exclude_columns(reasons)
    schema = plan.schema.model_copy(update={"left_out": plan.schema.left_out | reasons})
    return replace(plan, schema=schema, label_times=columns, detected_label_times=detected)


def _detect_label_times(
    plan: FeaturePlan, log: LogReader, settings: DataSettings, declared: dict[int, str]
) -> dict[int, str]:
    assert plan.time is not None
    excluded = [*plan.pinned_columns, *settings.ignore, *declared.values(), plan.time]
    candidates = [
        name
        for name in log.columns
        if (
            _TIME_NAME.search(to_snake_case(name))
            or plan.schema.left_out.get(name) == RAW_TIMESTAMP_REASON
        )
        and log.has_column(name)
        and not (find_column(name, excluded) or is_logged_column(name) or name == plan.time_of_day)
    ]
    detected: dict[int, str] = {}
    roles: dict[str, ColumnRole] = dict.fromkeys(plan.labels, "verbatim")
    roles |= dict.fromkeys(filter(None, (plan.time, plan.time_of_day)), "time")
    for name in candidates:
        with suppress(InputError):  # The encoding pass reports an invalid value with its location.
            table = log.read_sample(roles | {name: "time"}, _SAMPLE_ROW_COUNT)
            is_positive = (
                TargetLabelReader(plan.labels, plan.funnel, allow_missing=True)(table) == 1
            )
            times = read_times(table, plan.time, plan.time_format, plan.time_of_day)
            label_times = parse_times(table, name, plan.time_format, strict=False)
            is_present = (times != MISSING_TIMESTAMP) & (label_times >= times - MAX_EARLY_MS)
            matches = is_positive[is_present].sum(axis=0)
            coverage = matches / np.maximum(is_positive.sum(axis=0), 1)
            precision = matches / max(is_present.sum(), 1)
            target = int((coverage * precision).argmax())
            is_match = coverage[target] >= _MIN_POSITIVE_COVERAGE and not is_present.all()
            if is_match and precision[target] >= _MIN_PRECISION and target not in declared:
                detected[target] = name
    return detected
