"""libffm: "label field:index:value ...".

The column `field_3` holds a row's indices in field 3. If the values in that field vary, the
column `field_3_value` holds their sum.
"""

import re
from collections.abc import Iterator, Sequence

import polars as pl

from clickodds.schema.fields import Field
from clickodds_training.io.data_source import (
    MAX_COLUMNS,
    ColumnSpec,
    DataSource,
    LogError,
    TableChunk,
)
from clickodds_training.io.files import InputFile
from clickodds_training.io.formats.line_patterns import NUMBER_PATTERN, parse_lines

_TRIPLE_PATTERN = rf"\s+[0-9]{{1,9}}:[0-9]+:{NUMBER_PATTERN}"
_ROW_PATTERN = rf"^\s*(?P<click>{NUMBER_PATTERN})(?P<triples>(?:{_TRIPLE_PATTERN})*)\s*$"
_EXPECTED = "a libffm row: a label, then field:index:value triples"
_COLUMN_NAME = re.compile(r"field_(\d{1,9})(_value)?")
_INDEX, _VALUE = pl.col("index"), pl.col("value")


def _aggregate_fields(rows: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each field that occurs in a row: its indices and the sum of its values."""
    triples = (
        rows.select(pl.col("triples").str.extract_all(r"\S+"))
        .with_row_index("row")
        .explode("triples", empty_as_null=False)
        .select("row", pl.col("triples").str.splitn(":", 3))
        .unnest("triples")
        .rename({"field_0": "field", "field_1": "index", "field_2": "value"})
        .cast({"field": pl.Int32, "value": pl.Float64})
    )
    return triples.group_by("field", "row").agg(
        _INDEX.filter(_VALUE != 0).str.join(","),
        _VALUE.sum(),
        low=_VALUE.min(),
        high=_VALUE.max(),
    )


def _scan_fields(file: InputFile) -> dict[str, ColumnSpec]:
    """Scan the whole file, since a field may first appear on the last line."""
    is_list, value_ranges = set[int](), dict[int, tuple[float, float]]()
    for rows, _ in parse_lines(file, _ROW_PATTERN, _EXPECTED):
        summary = (
            _aggregate_fields(rows)
            .group_by("field")
            .agg(_INDEX.str.contains(",").any(), pl.min("low"), pl.max("high"))
        )
        for field, has_several, low, high in summary.iter_rows():
            bounds = (low, high, *value_ranges.get(field, ()))
            value_ranges[field] = (min(bounds), max(bounds))
            is_list |= {field} if has_several else set()
        if len(value_ranges) > MAX_COLUMNS:
            raise LogError(f"{file.path}: has more than {MAX_COLUMNS} fields")
    specs: dict[str, ColumnSpec] = {}
    for field, (low, high) in sorted(value_ranges.items()):
        name = f"field_{field}"
        specs[name] = Field(name=name, kind="list" if field in is_list else "category")
        if low < high:
            specs[f"{name}_value"] = Field(name=f"{name}_value", kind="number")
    return specs


def _build_table(rows: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
    entries_by_field = _aggregate_fields(rows).partition_by("field", as_dict=True)
    for name in columns:
        if match := _COLUMN_NAME.fullmatch(name):
            column = pl.repeat("", len(rows), eager=True)
            if (entries := entries_by_field.get((int(match[1]),))) is not None:
                values = entries["value"].cast(pl.String) if match[2] else entries["index"]
                column = column.scatter(entries["row"], values)
            rows = rows.with_columns(column.alias(name))
    return rows.select(columns)


def detect_format(file: InputFile) -> DataSource | None:
    if not re.match(rf"{NUMBER_PATTERN}{_TRIPLE_PATTERN}(\s|$)", file.first_line):
        return None
    specs = _scan_fields(file)

    def read_chunks(columns: Sequence[str]) -> Iterator[TableChunk]:
        for rows, line_numbers in parse_lines(file, _ROW_PATTERN, _EXPECTED):
            yield _build_table(rows, columns).to_arrow(), line_numbers

    return DataSource(
        str(file.path),
        "libffm",
        ("click", *specs),
        read_chunks,
        row_unit="line",
        column_specs=specs,
        implicit_columns=_COLUMN_NAME,
    )
