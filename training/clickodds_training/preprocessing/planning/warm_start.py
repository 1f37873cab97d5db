"""Restores the feature plan of a previous version for a warm start."""

from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds.schema.fields import Field, Schema
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.data_source import find_column
from clickodds_training.io.log_reader import LogReader
from clickodds_training.preprocessing.planning.feature_plan import (
    LABEL_PURPOSE,
    FeaturePlan,
    collect_declared_specs,
    resolve_labels,
)
from clickodds_training.preprocessing.planning.openrtb import resolve_stored_mapping


def _restore_labels(log: LogReader, settings: DataSettings, previous: Manifest) -> tuple[str, ...]:
    """`--label` may rename the targets of `previous`, but not add, remove or reorder them."""
    if "funnel" in settings.model_fields_set and settings.funnel != previous.funnel:
        raise InputError("a warm start cannot change --funnel")
    if "label" not in settings.model_fields_set:
        return tuple(log.require_column(name, LABEL_PURPOSE) for name in previous.labels)
    labels = resolve_labels(log, settings)
    if len(labels) != len(previous.labels) or any(
        find_column(label, previous.labels) not in (None, stored)
        for label, stored in zip(labels, previous.labels, strict=True)
    ):
        raise InputError(
            f"a warm start cannot change the targets {','.join(previous.labels)} to "
            f"{','.join(labels)}; remove either --label or --warm-start"
        )
    return labels


def restore_feature_plan(log: LogReader, settings: DataSettings, previous: Manifest) -> FeaturePlan:
    """Reuse the fields of `previous`, except joined ones: its weights require the same inputs."""
    summary, schema = previous.reading, previous.inputs
    fields = tuple(field for field in schema.fields if field.column not in schema.attribute_columns)

    labels = _restore_labels(log, settings, previous)
    weight, time = settings.weight or summary.weight, settings.time or summary.time
    weight = weight and log.require_column(weight, "the sample weight")
    time = time and log.require_column(time, "the time column")
    kinds = {
        log.require_column(field.column, "an input of the previous version"): field.kind
        for field in fields
    }
    for column, spec in collect_declared_specs(log, settings, labels, weight).items():
        if kinds.get(column) != (spec.kind if isinstance(spec, Field) else None):
            raise InputError(f"a warm start cannot change the type or role of column {column!r}")
    excluded_columns = {
        column: schema.left_out.get(column, "is not an input of the previous version")
        for column in log.columns
        if column not in kinds
    }
    time_format = settings.time_format
    if time_format == "auto" and time and find_column(time, [summary.time or ""]):
        time_format = summary.time_format
    time_of_day = summary.time_of_day if find_column(time or "", [summary.time or ""]) else None
    time_of_day = time_of_day and log.require_column(time_of_day, "the time of day")
    mapping = resolve_stored_mapping(log, settings, fields, schema.openrtb)
    return FeaturePlan(
        schema=Schema(fields=fields, left_out=excluded_columns, openrtb=mapping),
        labels=labels,
        funnel=previous.funnel,
        weight=weight,
        time=time,
        time_format=time_format,
        time_of_day=time_of_day,
        preset=summary.preset,
        reasons={field.name: "previous version" for field in fields},
        numeric_ids=summary.numeric_ids,
        pinned_columns=frozenset(field.column for field in fields),
    )
