"""Infers each column's field from its profile, so the order of the rows changes no result."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from clickodds.errors import InputError
from clickodds.kernels.tokenization import tokenize_text
from clickodds.schema.fields import Field
from clickodds.schema.normalization import (
    DEFAULT_SEPARATORS,
    NULL_TOKENS,
    SUPPORTED_SEPARATORS,
    Normalization,
)
from clickodds_training.io.data_source import ColumnSpec
from clickodds_training.io.numbers import match_numbers
from clickodds_training.preprocessing.profiling import lists, numbers, spellings
from clickodds_training.preprocessing.profiling.names import get_name_hints
from clickodds_training.preprocessing.profiling.sketch import PLACEHOLDERS, ColumnProfile

ROW_ID_REASON = "is a row id"
_IP_ADDRESS = r"^(\d{1,3}\.){3}(\d{1,3}|\*)$|^[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,7}$"
_NUMBER_WITH_UNIT = r"^-?(\p{Sc}\s*[\d.,]+|[\d.,]+\s*[%\p{Sc}])$"
# A half-open interval such as (10,50], or a range with thousands separators such as 10,000-19,999.
_RANGE = (
    r"^(\([^,]+,[^,]+\]|\[[^,]+,[^,]+\))$"
    r"|^[^,]*\d(,\d{3})*\s*(-|\u2013|to)\s*\D?\d+(,\d{3})+[^,]*$"
)
_MIN_SERIAL_DATE, _MAX_SERIAL_DATE = 36_526, 54_789  # In a spreadsheet, 2000 to 2049.
_MIN_LARGE_TEXT_CARDINALITY = 7500


@dataclass(frozen=True)
class ColumnType:
    spec: ColumnSpec
    """The field, or the reason for excluding the column."""
    is_numeric_id: bool = False
    """The field is categorical and its values are numbers, possibly with thousands separators."""
    error: str | None = None
    """Why no type can be inferred safely. `spec` then excludes the column."""
    reason: str = field(default="", compare=False)


@dataclass(frozen=True)
class TypeInference:
    """The inputs of type inference, other than the values."""

    fields: Mapping[str, Field | None]
    """Each column to profile, with its field if an option, the format or a preset gives one."""
    declared_columns: frozenset[str] = frozenset()
    """The columns whose field comes from an option."""
    decimal_mark: str = "point"
    """How to read a number that is valid with either mark."""
    is_catalog: bool = False
    """Each row is an item, so unique strings are titles and not row ids."""

    def infer_types(self, profiles: Mapping[str, ColumnProfile]) -> dict[str, ColumnType]:
        is_na_null = spellings.writes_null_as_na(profiles)
        types = {}
        for name, predefined in self.fields.items():
            column = _Column(self, name, profiles[name], is_na_null)
            try:
                types[name] = (
                    column.complete_field(predefined) if predefined else column.infer_type()
                )
            except InputError as error:
                types[name] = ColumnType(error.message, error=error.message)
        return types


@dataclass(frozen=True)
class _Column:
    options: TypeInference
    name: str
    profile: ColumnProfile
    is_na_null: bool

    def infer_type(self) -> ColumnType:
        profile, base = self.profile, Field(name=self.name)
        if not len(profile.values):
            return self._create_category(base, "empty")
        if profile.values.str.contains(_RANGE).sum() >= len(profile.values) / 3:
            return self._create_category(base, "ranges")
        has_decimal_comma = self.options.decimal_mark == "comma"
        if lists.is_numeric_list(profile, has_decimal_comma=has_decimal_comma):
            separators = DEFAULT_SEPARATORS + " " * (not profile.match_fraction(","))
            return self._create_list(base, separators, "delimited numbers")
        if numeric_type := self._infer_numeric_type(base):
            return numeric_type
        if profile.match_fraction("^Mozilla/") > 0.5:
            return ColumnType(Field(name=self.name, derive="system_browser"), reason="user agents")
        if profile.match_fraction(_IP_ADDRESS) - profile.match_fraction(r"^\d\d?:\d\d:\d\d$") > 0.9:
            return ColumnType(Field(name=self.name, derive="network"), reason="IP addresses")
        if (dimension := lists.find_vector_dimension(profile) or 0) > 1 or (
            dimension and profile.match_fraction(r"^\[") == 1
        ):
            return self._create_vector(base, dimension)
        if lists.is_list_literal(profile):
            return self._create_list(base, DEFAULT_SEPARATORS, "printed lists")
        has_units = profile.match_fraction(_NUMBER_WITH_UNIT) > 0.9
        if has_units and profile.cardinality > numbers.MAX_LOW_CARDINALITY:
            advice = "remove the unit, or use --categorical"
            raise InputError(f"{profile.values[0]!r} is a number with a unit; {advice}")
        is_text = (
            profile.cardinality > min(profile.row_count / 4, _MIN_LARGE_TEXT_CARDINALITY)
            and profile.match_fraction(r"\S\s+\S+\s+\S") > 0.5
        )
        found_separators = lists.find_separators(profile)
        has_words = profile.match_fraction(r"(^|\s)\p{L}+(\s|$)") > 0.5
        if found_separators and not (is_text and has_words and " " in found_separators):
            return self._create_list(base, found_separators, "delimited values")
        if is_text:
            return self._create_text(base, "multi-word strings")
        if numbers.is_nearly_unique(profile):
            if self.options.is_catalog and profile.match_fraction(r"\p{L}"):
                return self._create_text(base, "unique per item")
            return ColumnType(f"{ROW_ID_REASON}: nearly all values are unique")
        reason = "non-numeric values" if profile.cardinality > 1 else "constant"
        return self._create_category(base, reason)

    def complete_field(self, base: Field) -> ColumnType:
        """Infer what a predefined kind leaves open: normalization, length and dimension."""
        profile, is_declared = self.profile, self.name in self.options.declared_columns
        if base.kind == "category":
            return self._create_category(base)
        if base.kind == "text":
            return self._create_text(base)
        if base.kind == "number":
            is_scalar = profile.compute_fraction(match_numbers(profile.values)) > 0.5
            dimension = (
                None if is_scalar else lists.find_vector_dimension(profile, is_declared=True)
            )
            if dimension and (dimension > 1 or profile.match_fraction(r"^\[") > 0.5):
                return self._create_vector(base, dimension)
            return self._create_number(base)
        if not is_declared:
            if (dimension := lists.find_vector_dimension(profile)) and dimension > 1:
                return self._create_vector(base, dimension)
            return self._create_list(base, DEFAULT_SEPARATORS)
        if lists.is_list_literal(profile):
            return self._create_list(base, DEFAULT_SEPARATORS)
        separators = lists.find_separators(profile, is_declared=True)
        is_unique = profile.cardinality > 100 and profile.duplicate_fraction < 0.2
        if separators is None and is_unique and profile.match_fraction(r"\w[\W_]+\w") > 0.5:
            raise InputError(
                f"{profile.values[0]!r} is one item, as is every value of this --list column; "
                f"separate the items by one of {SUPPORTED_SEPARATORS!r}, or use --text"
            )
        return self._create_list(base, separators or DEFAULT_SEPARATORS)

    def _infer_numeric_type(self, base: Field) -> ColumnType | None:
        profile, hints = self.profile.drop_values(PLACEHOLDERS), get_name_hints(self.name)
        if not len(profile.values):
            return None
        parsed = numbers.parse_localized_numbers(profile.values, self.options.decimal_mark)
        if not numbers.is_numeric_column(profile, parsed, hints):
            return None
        if profile.values.str.contains(r"^\d+([|;^]\d+)+$").sum() >= 3:  # Mostly one-item lists.
            return None
        if hints.is_date and _MIN_SERIAL_DATE <= parsed.min() <= parsed.max() <= _MAX_SERIAL_DATE:
            raise InputError(
                f"{profile.values[0]!r} looks like a spreadsheet serial date; "
                "save it as a date, or use --time to order rows by it, or --numeric"
            )
        role, reason = numbers.classify_numbers(profile, parsed, hints)
        if not np.isfinite(parsed).all() and (hints.is_version or hints.is_id) and role == "number":
            return None
        if role == "row id":
            return ColumnType(ROW_ID_REASON)
        create_type = self._create_number if role == "number" else self._create_category
        return create_type(base, reason)

    def _create_number(self, base: Field, reason: str = "") -> ColumnType:
        values = self.profile.values
        placeholders = sorted(values.filter(values.is_in(PLACEHOLDERS)))
        rules = Normalization(null_tokens=(*NULL_TOKENS, *placeholders), unicode=True)
        spec = base.model_copy(update={"kind": "number", "normalization": rules})
        return ColumnType(spec, reason=reason)

    def _create_category(self, base: Field, reason: str = "") -> ColumnType:
        values = self.profile.values
        tokens = spellings.find_literal_tokens(self.name, self.profile, is_na_null=self.is_na_null)
        rules = spellings.infer_normalization(self.name, values, tokens)
        is_numeric_id = (
            self.name not in self.options.declared_columns
            and len(values) > 0
            and match_numbers(values.head(8)).all()
            and match_numbers(values).all()
        )
        spec = base.model_copy(update={"normalization": rules})
        return ColumnType(spec, is_numeric_id, reason=reason)

    def _create_list(self, base: Field, separators: str, reason: str = "") -> ColumnType:
        return ColumnType(lists.create_list_field(base, self.profile, separators), reason=reason)

    def _create_text(self, base: Field, reason: str = "") -> ColumnType:
        """The slot count is the 99th percentile of the distinct values' token counts."""
        lengths = [len(tokenize_text(text, lists.MAX_SLOTS)) for text in self.profile.values]
        slots = max(int(np.quantile(lengths or [8], 0.99, method="higher")), 1)
        return ColumnType(base.model_copy(update={"kind": "text", "slots": slots}), reason=reason)

    def _create_vector(self, base: Field, dimension: int) -> ColumnType:
        spec = Field(name=base.name, kind="vector", dimension=dimension)
        return ColumnType(spec, reason="numbers of one length")
