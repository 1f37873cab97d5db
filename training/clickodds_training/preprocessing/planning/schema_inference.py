"""Infers the feature plan of a new model.

In decreasing precedence, a column's spec comes from the settings, the file format, a dataset
preset, or type inference on the column's values.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from clickodds.schema.fields import Field, Schema
from clickodds.schema.log_columns import LOGGED_TIME
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.data_source import ArrowTable, ColumnSpec, LogError, find_column
from clickodds_training.io.log_reader import LogReader
from clickodds_training.io.normalization import ColumnRole
from clickodds_training.io.sampling import SystematicSampler
from clickodds_training.preprocessing.planning.exclusions import find_exclusion_reason
from clickodds_training.preprocessing.planning.feature_plan import (
    DECLARED_REASON,
    FeaturePlan,
    collect_declared_specs,
    create_conflict_error,
    resolve_labels,
)
from clickodds_training.preprocessing.planning.openrtb import (
    find_unpopulated_columns,
    resolve_stored_mapping,
)
from clickodds_training.preprocessing.planning.presets import PRESETS, detect_preset
from clickodds_training.preprocessing.planning.time_columns import plan_time_columns
from clickodds_training.preprocessing.planning.time_samples import find_uncertain_time_columns
from clickodds_training.preprocessing.profiling.column_types import TypeInference
from clickodds_training.preprocessing.profiling.log_profiles import (
    get_default_decimal_mark,
    infer_from_head,
    infer_from_whole_log,
)
from clickodds_training.preprocessing.profiling.sketch import ColumnProfile

INFERENCE_ROW_COUNT = 30_000


def infer_feature_plan(
    log: LogReader, settings: DataSettings, profiles: Mapping[str, ColumnProfile] | None = None
) -> FeaturePlan:
    """`profiles` describe the whole log. Without them, the plan may be provisional."""
    labels = resolve_labels(log, settings)
    weight = settings.weight and log.require_column(settings.weight, "specified by --weight")
    time = settings.time and log.require_column(settings.time, "specified by --time")
    if time and time in labels:
        raise create_conflict_error(time)
    preset = detect_preset(log.columns) if settings.columns_of == "auto" else settings.columns_of
    specs, reasons = _collect_predefined_specs(log, preset)
    declared = collect_declared_specs(log, settings, labels, weight)
    specs |= declared
    reasons |= dict.fromkeys(declared, DECLARED_REASON)
    pinned_columns = frozenset([*declared, *([time] if time else [])])

    # A timestamp that a preset excludes from the features can still order the rows.
    timestamp = find_column("timestamp", log.columns)
    preferred_time = time or (None if timestamp in declared else timestamp)
    roles = {
        name: _get_sampling_role(specs.get(name), name in declared)
        for name in log.columns
        if not isinstance(specs.get(name), str) or name == preferred_time
    }
    table = _read_sample(log, labels, roles)
    time_candidates = [name for name in roles if name not in specs or name == preferred_time]
    is_head = len(table) == INFERENCE_ROW_COUNT and not time
    if is_head and (uncertain := find_uncertain_time_columns(table, time_candidates)):
        time_candidates = uncertain
        table = _sample_whole_log(log, labels, {name: roles[name] for name in uncertain})
    time_plan = plan_time_columns(log, table, time_candidates, labels, settings)
    time = time_plan.column
    if not time and LOGGED_TIME in log.columns and LOGGED_TIME not in declared:
        time = LOGGED_TIME

    inference = TypeInference(
        _select_profiled_columns(log, specs, time_plan.specs, declared),
        frozenset(declared),
        get_default_decimal_mark(log),
    )
    if profiles is None:
        types, provisional_types = infer_from_head(log, inference, INFERENCE_ROW_COUNT)
    else:
        types, provisional_types = infer_from_whole_log(log, inference, profiles), None

    fields: list[Field] = []
    excluded_columns: dict[str, str] = {}
    for column in log.columns:
        spec = specs.get(column)
        if spec is None and column in time_plan.specs:
            for time_spec in time_plan.specs[column]:
                if isinstance(time_spec, str):
                    excluded_columns[column] = time_spec
                else:
                    fields.append(time_spec)
                    reasons[time_spec.name] = "time column"
            continue
        if spec is None or column in types:
            spec = types[column].spec
            reasons[column] = types[column].reason or reasons.get(column, "")
        if isinstance(spec, str):
            excluded_columns[column] = spec
            continue
        fields.append(spec)
        reasons[spec.name] = reasons[column]
    if not fields:
        raise LogError(format_no_features_error(log, excluded_columns))

    mapping = resolve_stored_mapping(log, settings, fields, PRESETS[preset].openrtb)
    return FeaturePlan(
        schema=Schema(fields=tuple(fields), left_out=excluded_columns, openrtb=mapping),
        labels=labels,
        funnel=settings.funnel,
        weight=weight,
        time=time,
        time_format=time_plan.time_format,
        time_of_day=time_plan.time_of_day,
        preset=preset,
        reasons={field.name: reasons[field.name] for field in fields},
        unfitted_indices=tuple(
            index
            for index, field in enumerate(fields)
            if field.kind == "number" and not field.edges
        ),
        numeric_ids=tuple(name for name, each in types.items() if each.is_numeric_id),
        pinned_columns=pinned_columns,
        inferred_columns=frozenset(types.keys() - specs.keys()),
        provisional_types=provisional_types,
    )


def format_no_features_error(log: LogReader, excluded_columns: Mapping[str, str]) -> str:
    reasons = "; ".join(f"{name!r} {reason}" for name, reason in excluded_columns.items())
    return f"{log.name}: no feature columns remain: {reasons}"


def _collect_predefined_specs(
    log: LogReader, preset: str
) -> tuple[dict[str, ColumnSpec], dict[str, str]]:
    """Return the specs that follow from column names, the preset or the format, and the reasons."""
    specs: dict[str, ColumnSpec] = {
        name: reason for name in log.columns if (reason := find_exclusion_reason(name))
    }
    reasons = {}
    origins = [(PRESETS[preset].column_specs, f"{preset} preset")]
    origins += [(source.column_specs, f"{source.format_name} format") for source in log.sources]
    for predefined, origin in origins:
        for name, spec in predefined.items():
            if column := find_column(name, log.columns):
                renamed = (
                    spec if isinstance(spec, str) else spec.model_copy(update={"name": column})
                )
                specs[column], reasons[column] = renamed, origin
    return specs | find_unpopulated_columns(log), reasons


def _select_profiled_columns(
    log: LogReader,
    specs: Mapping[str, ColumnSpec],
    time_columns: Collection[str],
    declared_columns: Collection[str],
) -> dict[str, Field | None]:
    """Return the columns whose field depends on their values, each with any predefined field."""
    columns: dict[str, Field | None] = {}
    for name in log.columns:
        spec = specs.get(name)
        if spec is None and name not in time_columns:
            columns[name] = None
        elif isinstance(spec, Field) and (
            name in declared_columns or not (spec.derive or spec.kind == "number")
        ):
            columns[name] = spec
    return columns


def _get_sampling_role(spec: ColumnSpec | None, is_declared: bool) -> ColumnRole:
    if isinstance(spec, str):  # The only excluded column that is sampled is the time column.
        return "time"
    is_typed = spec is not None and (is_declared or spec.derive or spec.kind != "category")
    return "verbatim" if is_typed else "unknown"


def _read_sample(
    log: LogReader, labels: Sequence[str], roles: Mapping[str, ColumnRole]
) -> ArrowTable:
    """Read the rows in which time columns are detected."""
    roles = {**dict.fromkeys(labels, "verbatim"), **roles}
    for name in roles:
        log.require_column(name, "another file has it; exclude it with --ignore")
    table = log.read_sample(roles, INFERENCE_ROW_COUNT)
    # A single class in the first rows suggests that the log is sorted by label.
    if not log.has_unrepresentative_head and len(table[labels[0]].unique()) == 1:
        table = replace(log, has_unrepresentative_head=True).read_sample(roles, INFERENCE_ROW_COUNT)
    return table


def _sample_whole_log(
    log: LogReader, labels: Sequence[str], roles: Mapping[str, ColumnRole]
) -> ArrowTable:
    sampler = SystematicSampler(INFERENCE_ROW_COUNT)
    for batch in log.read_batches({**dict.fromkeys(labels, "verbatim"), **roles}):
        sampler.add(batch.table)
    return sampler.get_table()
