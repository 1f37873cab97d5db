"""Extends a plan with the `--position` column."""

from dataclasses import replace

import numpy as np
import polars as pl

from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.schema.fields import Field, Schema
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.data_source import LogError, find_column
from clickodds_training.io.log_reader import LogReader
from clickodds_training.preprocessing.planning.feature_plan import (
    FeaturePlan,
    create_conflict_error,
)

MAX_POSITION_COUNT = 1000


def declare_position(
    settings: DataSettings, log: LogReader, previous: Schema | None
) -> DataSettings:
    """Return settings in which the position is categorical, so that it is parsed as such."""
    if previous:
        stored = previous.position_field
        is_changed = settings.position and not (
            stored and find_column(settings.position, [stored.column])
        )
        if is_changed or settings.reference_position is not None:
            raise InputError("a warm start cannot add or change --position or reference_position")
        return settings
    if not settings.position:
        if settings.reference_position is not None:
            raise InputError("reference_position needs --position")
        return settings
    column = log.require_column(settings.position, "specified by --position")
    if any(find_column(column, cross) for cross in settings.crosses):
        raise InputError(f"the position {column!r} has a separate effect, and cannot be crossed")
    return settings.model_copy(update={"categorical": (*settings.categorical, column)})


def parse_position_numbers(positions: tuple[str, ...]) -> list[float] | None:
    """Return None unless every position is a number."""
    numbers = pl.Series(positions, dtype=pl.String).str.strip_chars().cast(pl.Float64, strict=False)
    return None if numbers.has_nulls() else numbers.to_list()


def add_position_field(plan: FeaturePlan, log: LogReader, name: str) -> FeaturePlan:
    """List the column's values in its field. Numbers are in increasing order."""
    schema, column = plan.schema, log.require_column(name)
    keys = [lookup.key for lookup in schema.all_lookups]
    if schema.feed:
        keys.append(schema.feed.user)
    field = next((each for each in schema.fields if each.name == column), None)
    if field is None or column in (plan.time, *keys, *schema.attribute_columns):
        raise create_conflict_error(column)
    if len(schema.fields) == 1:
        raise LogError(f"{log.name}: has no feature column besides the position {column!r}")
    positions = _read_positions(plan, log, field)
    if numbers := parse_position_numbers(positions):
        positions = tuple(positions[index] for index in np.argsort(numbers))
    position_field = field.model_copy(update={"positions": positions, "dimension": 1})
    fields = (position_field if each is field else each for each in schema.fields)
    reasons = plan.reasons | {column: "set by --position"}
    return replace(plan, schema=schema.with_fields(*fields), reasons=reasons)


def _read_positions(plan: FeaturePlan, log: LogReader, field: Field) -> tuple[str, ...]:
    """Return one spelling of each distinct value."""
    encoder, spellings = Encoder(Schema(fields=(field,))), dict[int, str]()
    for batch in log.read_batches({field.column: plan.column_roles[field.column]}):
        with batch.add_error_location():
            hashes = encoder.hash_batch(encoder.read_table(batch.table))[:, 0]
        distinct, rows = np.unique(hashes, return_index=True)
        texts = batch.table[field.column].take(rows).to_pylist()
        spellings = dict(zip(distinct.tolist(), map(str, texts), strict=True)) | spellings
        spellings.pop(int(encoder.missing_hashes[0]), None)
        if len(spellings) > MAX_POSITION_COUNT:
            raise LogError(
                f"{log.name}: --position {field.column!r} has more than {MAX_POSITION_COUNT:,} "
                "distinct values; cap it, so that the deepest positions share one value"
            )
    if not spellings:
        raise LogError(f"{log.name}: --position {field.column!r} is empty on every row")
    return tuple(sorted(spellings.values()))
