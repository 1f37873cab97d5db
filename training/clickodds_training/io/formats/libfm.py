"""libFM ("label index:1 ...") and yzx, which has the winning price after the label.

The column `features` lists a row's indices. If every row has one index per field, `field_1`,
`field_2` and so on hold them separately. A feature index file restores field names and values.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from clickodds.arrays import Int64Array
from clickodds.schema.fields import Field
from clickodds_training.io.data_source import ColumnSpec, DataSource, LogError, TableChunk
from clickodds_training.io.files import InputFile
from clickodds_training.io.formats.line_patterns import parse_lines

_PREFIX_PATTERN = r"^\s*(?P<click>[-+.\d]+)(?:\s+(?P<payprice>[.\d]+))?"
_ROW_PATTERN = _PREFIX_PATTERN + r"(?P<features>(?:\s+[0-9]+:1(?:\.0*)?)*)\s*$"
_INDEX_PATTERN = r"^(?P<field>[^:\t]+)(?::(?P<value>[^\t]*))?\t(?P<index>[0-9]+)\s*$"


def _read_rows(file: InputFile) -> Iterator[tuple[pl.DataFrame, Int64Array]]:
    indices = pl.col("features").str.replace_all(r":\S*", "").str.extract_all(r"\d+")
    expected = (
        "a label, then index:1 pairs with no other value; "
        "convert a libsvm file with other values to CSV, Parquet or libffm"
    )
    for frame, line_numbers in parse_lines(file, _ROW_PATTERN, expected):
        yield frame.with_columns(indices), line_numbers


def _is_feature_index(file: InputFile) -> bool:
    has_index_name = file.path.name.startswith("featindex")
    return has_index_name and bool(re.match(_INDEX_PATTERN, file.first_line))


def _find_feature_index(file: InputFile) -> Path | None:
    """Search the input files, then the sibling: featindex.fm.txt for train.fm.txt."""
    sibling = file.path.with_name("featindex" + "".join(file.path.suffixes))
    for path in (*file.input_paths, sibling):
        if path.is_file() and _is_feature_index(InputFile(path, file.parse_options)):
            return path
    return None


def _read_feature_index(file: InputFile) -> pl.DataFrame:
    chunks = parse_lines(file, _INDEX_PATTERN, "field:value, a tab and an index")
    return pl.concat(frame for frame, _ in chunks).fill_null("1")


def _count_fields(rows: pl.Series) -> int:
    """Return the index count per row; 0 if it varies or an index occurs at two positions."""
    lengths = rows.list.len()
    if lengths.n_unique() > 1:
        return 0
    pair_count = sum(rows.list.get(position).n_unique() for position in range(lengths[0]))
    return int(lengths[0]) if pair_count == rows.explode(empty_as_null=False).n_unique() else 0


def _add_named_fields(
    file: InputFile, rows: pl.DataFrame, line_numbers: Int64Array, feature_index: pl.DataFrame
) -> pl.DataFrame:
    """Add a column for each field of `feature_index` that occurs in `rows`."""
    pairs = (
        rows.select(index="features").with_row_index("row").explode("index", empty_as_null=False)
    )
    pairs = pairs.join(feature_index, on="index", how="left", maintain_order="left")
    if len(unknown := pairs.filter(pl.col("field").is_null())):
        location = f"{file.path}, line {line_numbers[unknown['row'][0]]}"
        raise LogError(f"{location}: index {unknown['index'][0]} is not in the feature index")
    for (field,), field_pairs in pairs.partition_by("field", as_dict=True).items():
        values = field_pairs.group_by("row").agg(pl.col("value").str.join(","))
        column = pl.repeat("", len(rows), eager=True).scatter(values["row"], values["value"])
        rows = rows.with_columns(column.alias(field))
    return rows


def _add_positional_fields(
    file: InputFile, rows: pl.DataFrame, line_numbers: Int64Array, columns: Sequence[str]
) -> pl.DataFrame:
    if len(invalid := (rows["features"].list.len() != len(columns)).arg_true()):
        message = f"expected {len(columns)} features, as on the first lines"
        raise LogError(f"{file.path}, line {line_numbers[invalid[0]]}: {message}")
    return rows.with_columns(
        pl.col("features").list.get(position).alias(name) for position, name in enumerate(columns)
    )


def detect_format(file: InputFile) -> DataSource | None:
    if _is_feature_index(file):
        raise LogError(f"{file.path}: is a feature index; pass it with its libFM or yzx file")
    prefix = re.match(_PREFIX_PATTERN + r"\s+\d+:[-.\de]+(\s|$)", file.first_line)
    if not prefix:
        return None
    head, head_line_numbers = next(_read_rows(file))
    positional_columns = [f"field_{index + 1}" for index in range(_count_fields(head["features"]))]
    fields = [Field(name=name) for name in positional_columns]
    feature_index = None
    if index_path := _find_feature_index(file):
        feature_index = _read_feature_index(InputFile(index_path, file.parse_options))
        head = _add_named_fields(file, head, head_line_numbers, feature_index)
        fields = [
            Field(
                name=name,
                kind="list" if "," in "".join(head.get_column(name, default="")) else "category",
            )
            for name in feature_index["field"].unique(maintain_order=True)
        ]
    specs: dict[str, ColumnSpec] = dict.fromkeys(
        [*positional_columns, "features"], "duplicates the other fields"
    )
    specs |= {field.name: field for field in fields or [Field(name="features", kind="list")]}

    def read_chunks(columns: Sequence[str]) -> Iterator[TableChunk]:
        for rows, line_numbers in _read_rows(file):
            if feature_index is not None:
                rows = _add_named_fields(file, rows, line_numbers, feature_index)
            if not set(columns).isdisjoint(positional_columns):
                rows = _add_positional_fields(file, rows, line_numbers, positional_columns)
            rows = rows.with_columns(pl.col("features").list.join(","))
            absent = {name: pl.lit("") for name in columns if name not in rows}
            yield rows.with_columns(**absent).select(columns).fill_null("").to_arrow(), line_numbers

    return DataSource(
        str(file.path),
        "yzx" if prefix["payprice"] else "libFM",
        ("click", *(["payprice"] if prefix["payprice"] else []), *specs),
        read_chunks,
        row_unit="line",
        column_specs=specs,
        companion_files=(index_path,) if index_path else (),
        missing_column_hint="" if index_path else "pass the feature index (featindex*.txt) too",
    )
