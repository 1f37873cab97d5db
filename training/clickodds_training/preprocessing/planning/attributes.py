"""Infers the fields of a lookup table: a file or data frame with one row of attributes per key."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from clickodds.schema.fields import Field, Schema
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.data_source import find_column
from clickodds_training.io.log_reader import LogReader, get_column_roles
from clickodds_training.io.numbers import parse_field_numbers
from clickodds_training.preprocessing.planning.exclusions import find_exclusion_reason
from clickodds_training.preprocessing.planning.feature_plan import (
    DECLARED_REASON,
    KINDS_BY_OPTION,
)
from clickodds_training.preprocessing.planning.quantiles import compute_bucket_boundaries
from clickodds_training.preprocessing.profiling.column_types import TypeInference
from clickodds_training.preprocessing.profiling.log_profiles import (
    get_default_decimal_mark,
    infer_from_whole_log,
)


@dataclass(frozen=True)
class AttributePlan:
    fields: tuple[Field, ...] = ()
    """The attribute fields, without the key."""
    reasons: dict[str, str] = field(default_factory=dict)
    excluded_columns: dict[str, str] = field(default_factory=dict)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.column for each in self.fields))


def _format_reason(key: str, reason: str = "") -> str:
    return f"joined on {key}" + (f"; {reason}" if reason else "")


def infer_attribute_plan(
    reader: LogReader,
    key: str,
    settings: DataSettings,
    skipped_columns: Sequence[str] = (),
    *,
    has_titles: bool = False,
) -> AttributePlan:
    """Infer types from the table, since in the log a popular key's text would look categorical.

    Args:
        has_titles: Whether unique strings are text, as in an item catalog, instead of row ids.
    """
    reader.require_column(key, "the key on which it is joined")
    ignored = (key, *skipped_columns, *settings.ignore)
    columns = [name for name in reader.columns if not find_column(name, ignored)]
    predefined = {name: spec for each in reader.sources for name, spec in each.column_specs.items()}
    predefined |= {name: reason for name in columns if (reason := find_exclusion_reason(name))}
    declared = {
        name: Field(name=name, kind=kind)
        for option, kind in KINDS_BY_OPTION.items()
        for name in columns
        if find_column(name, getattr(settings, option))
    }
    specs = {name: declared.get(name) or predefined.get(name) for name in columns}
    excluded_columns = {name: spec for name, spec in specs.items() if isinstance(spec, str)}
    inference = TypeInference(
        {name: spec for name, spec in specs.items() if not isinstance(spec, str)},
        frozenset(declared),
        get_default_decimal_mark(reader),
        is_catalog=has_titles,
    )
    fields, reasons = [], {}
    for name, column_type in infer_from_whole_log(reader, inference, {}).items():
        if isinstance(column_type.spec, str):
            excluded_columns[name] = column_type.spec
        else:
            fields.append(column_type.spec)
            reason = DECLARED_REASON if name in declared else column_type.reason
            reasons[column_type.spec.name] = _format_reason(key, reason)
    return AttributePlan(_fit_bucket_boundaries(reader, fields), reasons, excluded_columns)


def _fit_bucket_boundaries(reader: LogReader, fields: Sequence[Field]) -> tuple[Field, ...]:
    numeric_fields = [each for each in fields if each.kind == "number" and not each.edges]
    if not numeric_fields:
        return tuple(fields)
    roles = get_column_roles(Schema(fields=tuple(numeric_fields)))
    chunks = [
        [parse_field_numbers(batch.table, each) for each in numeric_fields]
        for batch in reader.read_batches(roles)
    ]
    fitted = {
        each: each.model_copy(update={"edges": compute_bucket_boundaries(numbers)})
        for each, numbers in zip(numeric_fields, np.hstack(chunks), strict=True)
    }
    return tuple(fitted.get(each, each) for each in fields)


def restore_attribute_plan(schema: Schema, key: str) -> AttributePlan:
    """Reuse the fields of the table that a previous version's `schema` joins on `key`."""
    lookup = next(each for each in schema.all_lookups if each.key == key)
    fields = schema.get_table_schema(lookup).fields[1:]
    return AttributePlan(fields, {each.name: _format_reason(key) for each in fields})


def remove_attribute_options(
    settings: DataSettings, log: LogReader, table_columns: Collection[str]
) -> DataSettings:
    """Remove from the column options the names that only a lookup table has."""
    options = {
        option: tuple(
            name
            for name in getattr(settings, option)
            if log.has_column(name) or not find_column(name, list(table_columns))
        )
        for option in (*KINDS_BY_OPTION, "ignore")
    }
    return settings.model_copy(update=options)
