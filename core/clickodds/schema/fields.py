"""A model's input fields and their source columns. Attribute names are stored in the manifest."""

from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, Self

import pydantic

from clickodds.errors import InputError
from clickodds.schema.base import FrozenModel
from clickodds.schema.normalization import Normalization
from clickodds.schema.openrtb.mapping import RequestMapping

FieldKind = Literal["category", "number", "list", "text", "vector"]
Cross = tuple[str, ...]
"""The names of the fields that a feature cross combines."""
MAX_VECTOR_DIMENSION = 4096
Derivation = Literal["system", "browser", "system_browser", "network", "weekday", "hour"]
# The last two formats both have eight digits, so "auto" cannot distinguish them.
TimeFormat = Literal["auto", "yymmddhh", "yyyymmdd"]


class Field(FrozenModel):
    name: str
    kind: FieldKind = "category"
    source: str | None = None
    """The input column, if it differs from `name`."""
    derive: Derivation | None = None
    time_format: TimeFormat = "auto"
    utc_offset: int | None = pydantic.Field(default=None, gt=-1440, lt=1440)
    """None derives the weekday and hour in UTC. Otherwise they are in each value's own time zone,
    and this is the offset, in minutes, that applies to epoch times and to times in UTC."""
    edges: tuple[float, ...] = ()
    """Bucket boundaries of a numeric field: the inclusive upper bound of all but the last."""
    slots: int = pydantic.Field(default=1, ge=1, le=1024)
    """The maximum length of a list or text field. Longer values are truncated."""
    dimension: int = pydantic.Field(default=0, ge=0, le=MAX_VECTOR_DIMENSION)
    """The number of dense inputs: a vector's length, or 1 for a number used beside its bucket."""
    normalization: Normalization = Normalization()
    positions: tuple[str, ...] = ()
    """The values of the position field, whose one dense input is an index into them."""

    @property
    def column(self) -> str:
        return self.name if self.source is None else self.source

    @property
    def accepts_array(self) -> bool:
        return self.kind in ("list", "vector")

    @pydantic.model_validator(mode="after")
    def _validate_options(self) -> Self:
        if self.derive and self.kind != "category":
            raise ValueError(f"derive requires kind 'category', not {self.kind!r}")
        if self.slots > 1 and self.kind not in ("list", "text"):
            raise ValueError(f"slots = {self.slots} requires kind 'list' or 'text'")
        has_index = bool(self.positions)
        if has_index and (self.kind, self.dimension) != ("category", 1):
            raise ValueError("positions requires kind 'category' and dimension = 1")
        if self.kind == "vector" and not self.dimension:
            raise ValueError("kind 'vector' requires a dimension")
        if self.kind != "vector" and self.dimension > (self.kind == "number" or has_index):
            raise ValueError(f"dimension = {self.dimension} is invalid for kind {self.kind!r}")
        if any(low >= high for low, high in pairwise(self.edges)):
            raise ValueError("edges must be strictly increasing")
        return self


class InteractionSchema(FrozenModel):
    """The user, item, timestamp and feedback columns of an interaction log."""

    user: str
    item: str
    time: str
    time_format: TimeFormat = "auto"
    feedback: tuple[str, ...]
    item_columns: tuple[str, ...] = ()
    """The item catalog's columns, which a request may omit."""


class LookupSchema(FrozenModel):
    """A table whose `columns` are joined on the categorical field `key`."""

    key: str
    columns: tuple[str, ...]


class Schema(FrozenModel):
    fields: tuple[Field, ...] = pydantic.Field(min_length=1)
    left_out: dict[str, str] = {}
    """The training columns that are excluded from the model, each with the reason."""
    openrtb: RequestMapping | None = None
    """The mapping from a bid request to columns."""
    feed: InteractionSchema | None = None
    """If set, `fields` ends with the item id followed by the item catalog's fields."""
    lookups: tuple[LookupSchema, ...] = ()
    """In join order: a key may be a column of the item catalog or of an earlier table."""
    crosses: tuple[Cross, ...] = ()
    """Each has count statistics but no embedding."""

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The input column names. Several fields may derive from one column."""
        return tuple(dict.fromkeys(field.column for field in self.fields))

    @cached_property
    def slot_offsets(self) -> tuple[int, ...]:
        """Field `i` occupies `slot_offsets[i]:slot_offsets[i + 1]` of an encoded row."""
        return (0, *accumulate(field.slots for field in self.fields))

    @property
    def slot_count(self) -> int:
        return self.slot_offsets[-1]

    @cached_property
    def dense_offsets(self) -> tuple[int, ...]:
        """As `slot_offsets`, for the dense values, which follow the slots in an encoded row."""
        return tuple(
            accumulate((field.dimension for field in self.fields), initial=self.slot_count)
        )

    @property
    def dense_count(self) -> int:
        return self.row_width - self.slot_count

    @property
    def row_width(self) -> int:
        """The length of an encoded row: its slots and its dense values."""
        return self.dense_offsets[-1]

    @cached_property
    def position_field(self) -> Field | None:
        return next((field for field in self.fields if field.positions), None)

    @property
    def position_dense_index(self) -> int:
        """The index of the position among the dense values."""
        assert self.position_field is not None
        return self.get_row_columns(self.position_field.name)[-1] - self.slot_count

    @property
    def optional_columns(self) -> tuple[str, ...]:
        """The columns that a file or a data frame may lack."""
        position = self.position_field
        return (*self.attribute_columns, *([position.column] if position else ()))

    def get_field_index(self, name: str) -> int:
        return [field.name for field in self.fields].index(name)

    def get_slots(self, name: str) -> range:
        index = self.get_field_index(name)
        return range(*self.slot_offsets[index : index + 2])

    def get_row_columns(self, name: str) -> list[int]:
        """Return the indices of a field's slots and dense values in an encoded row."""
        index = self.get_field_index(name)
        return [*self.get_slots(name), *range(*self.dense_offsets[index : index + 2])]

    @property
    def required_interaction_schema(self) -> InteractionSchema:
        if self.feed is None:
            raise InputError("this operation requires a model trained with --user and --item")
        return self.feed

    @cached_property
    def item_schema(self) -> "Schema":
        """The schema of the item id and the item catalog's fields."""
        names = [field.name for field in self.fields]
        return Schema(fields=self.fields[names.index(self.required_interaction_schema.item) :])

    @cached_property
    def all_lookups(self) -> tuple[LookupSchema, ...]:
        """The item catalog, if the model has one, and `lookups`."""
        if self.feed is None:
            return self.lookups
        return LookupSchema(key=self.feed.item, columns=self.feed.item_columns), *self.lookups

    @cached_property
    def attribute_columns(self) -> tuple[str, ...]:
        """The columns that a lookup table supplies, so that a row may omit them."""
        return tuple(column for lookup in self.all_lookups for column in lookup.columns)

    def get_table_schema(self, lookup: LookupSchema) -> "Schema":
        """Return the schema of a lookup table's rows: the key, then the attributes."""
        attributes = (field for field in self.fields if field.column in lookup.columns)
        return Schema(fields=(self.fields[self.get_field_index(lookup.key)], *attributes))

    def with_fields(self, *fields: Field) -> Self:
        """Return a copy with other fields. `model_copy` would retain stale cached properties."""
        attributes = {name: getattr(self, name) for name in Schema.model_fields}
        return type(self)(**attributes | {"fields": fields})

    def with_crosses(self, crosses: tuple[Cross, ...]) -> Self:
        return self.model_copy(update={"crosses": crosses})

    def with_dense_numbers(self, enabled: bool) -> Self:
        """Return a copy whose numbers are, or are not, dense inputs beside their buckets."""
        update = {"dimension": int(enabled)}
        return self.with_fields(
            *(
                field.model_copy(update=update) if field.kind == "number" else field
                for field in self.fields
            )
        )

    @pydantic.model_validator(mode="after")
    def _validate_unique_names(self) -> Self:
        if len({field.name for field in self.fields}) < len(self.fields):
            raise ValueError("field names must be unique")
        return self
