"""OpenRTB bid requests, one per line or one per file, read with the mapping that serving uses."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickodds.arrays import Int64Array
from clickodds.errors import InputError
from clickodds.inputs.json_reader import MAX_UNKNOWN_COLUMNS
from clickodds.inputs.openrtb.reader import BidRequestReader, ImpressionBatch
from clickodds.inputs.openrtb.row_writer import CONSTANT, UNFILLED
from clickodds.schema.fields import Field
from clickodds.schema.openrtb.default_mapping import DEFAULT_MAPPING
from clickodds.schema.openrtb.mapping import (
    CANDIDATE,
    ID_COLUMNS,
    IMPRESSION_ID,
    SHOWN_ID_KEYS,
    TIMESTAMP,
    WRAPPER_KEYS,
    ColumnMapping,
    RequestMapping,
)
from clickodds.schema.openrtb.specification import ATTRIBUTES, ROOT_OBJECT
from clickodds_training.io.data_source import (
    ArrowTable,
    ColumnSpec,
    DataSource,
    LogError,
    TableChunk,
    find_column,
)
from clickodds_training.io.files import InputFile
from clickodds_training.io.formats.json_lines import (
    LineChunk,
    build_string_table,
    decode_members,
    read_json_lines,
    validate_line,
)
from clickodds_training.threads import map_in_order

_TIME_KEYS = (TIMESTAMP, "time", "ts")
_AD_KEY_PATTERN = re.compile(
    r"(?i)((ad|creative|campaign|advertiser|line_?item|cr|c)_?id|creative|campaign|advertiser|adomain)$"
)
_AMBIGUOUS_LABEL = "(which impression? give its id as impid)"
_IMPRESSION_LABEL_COLUMN = "(the label inside the impression)"
_REQUEST_CHUNK_SIZE = 4096
_DETECTION_LINE_COUNT = 20
_FULL_SCAN_LINE_COUNT = 8192
"""A later line is fully decoded only if it has a new top-level key."""
_COLUMN_SPECS: dict[str, ColumnSpec] = {
    **dict.fromkeys((*ID_COLUMNS, *SHOWN_ID_KEYS), "is a row id"),
    "user_id": "is a user id; list it in --categorical to use it as a feature",
    "user_agent": Field(name="user_agent", derive="system_browser"),
    "ip": Field(name="ip", derive="network"),
    "floor": Field(name="floor", kind="number"),
    "video_start_delay": Field(name="video_start_delay", kind="number", edges=(-2, -1, 0, 60)),
}


def _is_bid_request(text: str) -> bool:
    with suppress(msgspec.DecodeError, RecursionError):
        record = msgspec.json.decode(validate_line(text.encode()), type=dict[str, Any])
        objects = (record, *(record.get(key) for key in WRAPPER_KEYS))
        return any(isinstance(each, dict) and isinstance(each.get("imp"), list) for each in objects)
    return False


def _has_request_per_line(head: str) -> bool:
    """Checks several lines, so that an invalid first line is reported as an invalid request."""
    lines = head.lstrip().split("\n", _DETECTION_LINE_COUNT)[:_DETECTION_LINE_COUNT]
    return any(map(_is_bid_request, lines))


def read_bid_requests(file: InputFile) -> Iterator[LineChunk]:
    """Yield the file's bid requests with their line numbers."""
    if _has_request_per_line(head := file.read_head()):
        yield from read_json_lines(file, _REQUEST_CHUNK_SIZE)
    else:
        yield [msgspec.Raw(head.encode())], np.ones(1, np.int64)


class _CustomKeys:
    """A log's keys that are not in the OpenRTB specification, such as the label, time and ad."""

    def __init__(self, file: InputFile) -> None:
        self.value_types: dict[str, type] = {}
        self.candidate_keys: set[str] = set()
        seen_keys: set[str] = set()
        for lines, line_numbers in read_bid_requests(file):
            for line, line_number in zip(lines, line_numbers.tolist(), strict=True):
                try:
                    keys = decode_members(line).keys()
                    if line_number <= _FULL_SCAN_LINE_COUNT or not keys <= seen_keys:
                        seen_keys |= keys
                        self._add_record(msgspec.json.decode(line))
                except msgspec.DecodeError as error:
                    message = f"expected a bid request ({error})"
                    raise LogError(f"{file.path}, line {line_number}: {message}") from None
                if len(seen_keys) + len(self.value_types) > MAX_UNKNOWN_COLUMNS:
                    message = f"more than {MAX_UNKNOWN_COLUMNS} distinct keys"
                    raise LogError(f"{file.path}, line {line_number}: {message}")

    def _add_record(self, record: Any) -> None:
        if not isinstance(record, dict):
            return
        self._add_keys(record, ATTRIBUTES[ROOT_OBJECT] | {*WRAPPER_KEYS})
        self.candidate_keys |= self._add_keys(record.get(CANDIDATE), frozenset())
        for impression in record["imp"] if isinstance(record.get("imp"), list) else ():
            self._add_keys(impression, ATTRIBUTES["imp"])
        for key in WRAPPER_KEYS:
            self._add_record(record.get(key))

    def _add_keys(self, members: Any, standard_keys: frozenset[str]) -> set[str]:
        custom_keys = set()
        for key, value in members.items() if isinstance(members, dict) else ():
            first_item = value[0] if isinstance(value, list) and value else value
            if not (key in standard_keys or isinstance(first_item, dict) or value is None):
                custom_keys.add(key)
                if self.value_types.get(key) is not list:
                    self.value_types[key] = type(value)
        return custom_keys


class _RequestLogReader:
    def __init__(self, file: InputFile) -> None:
        self._file, self._custom_keys = file, _CustomKeys(file)
        custom_columns = self._custom_keys.value_types
        mapping = (file.parse_options.openrtb or RequestMapping()).merge_with_base(DEFAULT_MAPPING)
        if mapping.time == TIMESTAMP:
            time_key = next((key for key in _TIME_KEYS if key in custom_columns), TIMESTAMP)
            mapping = mapping.model_copy(update={"time": time_key})
        self.mapping = mapping
        # Not validated as a path, since --time accepts any key.
        time_column = ColumnMapping.model_construct(paths=(mapping.time,))
        full_mapping = mapping.with_default_columns({**ID_COLUMNS, TIMESTAMP: time_column})
        self.columns = tuple(dict.fromkeys([*custom_columns, *full_mapping.columns]))
        self._label = label = find_column(file.parse_options.labels[0], self.columns)
        paths = mapping.columns[label].paths if label in mapping.columns else ()
        impression_paths = (f"imp.{label}", *(path for path in paths if path.startswith("imp.")))
        self._full_mapping = full_mapping.with_default_columns(
            {_IMPRESSION_LABEL_COLUMN: ColumnMapping.model_construct(paths=impression_paths)}
        )

    def _read_impressions(
        self, columns: Sequence[str]
    ) -> Iterator[tuple[ImpressionBatch, Int64Array]]:
        reader = BidRequestReader(self._full_mapping, columns)

        def parse_chunk(chunk: LineChunk) -> tuple[ImpressionBatch, Int64Array]:
            lines, line_numbers = chunk
            try:
                return reader.read(lines), line_numbers
            except InputError as error:
                location = f"{self._file.path}, line {line_numbers[error.row or 0]}"
                location += f", {error.field!r}" if error.field else ""
                raise LogError(f"{location}: {error.message}") from None

        return map_in_order(parse_chunk, read_bid_requests(self._file))

    def find_empty_columns(self) -> frozenset[str]:
        """Find the columns that no request populates. A constant default does not count."""
        is_populated = np.zeros(len(self.columns), np.bool_)
        for impressions, _ in self._read_impressions(self.columns):
            kinds = impressions.source_kinds
            is_populated |= ((kinds != UNFILLED) & (kinds != CONSTANT)).any(axis=0)
        return frozenset(self.columns[index] for index in np.flatnonzero(~is_populated))

    def read_chunks(self, columns: Sequence[str]) -> Iterator[TableChunk]:
        shown_id_column = next((key for key in SHOWN_ID_KEYS if key in self.columns), None)
        id_columns = [shown_id_column, IMPRESSION_ID] if shown_id_column else [IMPRESSION_ID]
        all_columns = list(dict.fromkeys([*columns, *id_columns, _IMPRESSION_LABEL_COLUMN]))
        for impressions, line_numbers in self._read_impressions(all_columns):
            table = build_string_table(impressions.raw_batch, all_columns)
            table, line_numbers = self._select_shown_impressions(
                table, shown_id_column, impressions.row_offsets, line_numbers
            )
            yield table.select(columns), line_numbers

    def _select_shown_impressions(
        self,
        table: ArrowTable,
        shown_id_column: str | None,
        row_offsets: Int64Array,
        line_numbers: Int64Array,
    ) -> TableChunk:
        """If a line has the id of the shown impression, drop its other impressions."""
        row_counts = np.diff(row_offsets)
        keep_mask = lacks_shown_id = np.ones(len(table), np.bool_)
        if shown_id_column:
            shown_ids = table[shown_id_column]
            lacks_shown_id = pc.equal(shown_ids, "").to_numpy()
            keep_mask = lacks_shown_id | pc.equal(shown_ids, table[IMPRESSION_ID]).to_numpy()
            if not (has_match := np.logical_or.reduceat(keep_mask, row_offsets[:-1])).all():
                location = f"{self._file.path}, line {line_numbers[has_match.argmin()]}"
                raise LogError(f"{location}: no impression has the id in {shown_id_column!r}")
        label, is_ambiguous = self._label, lacks_shown_id & np.repeat(row_counts > 1, row_counts)
        if label in table.column_names and is_ambiguous.any():
            is_ambiguous &= pc.not_equal(table[label], table[_IMPRESSION_LABEL_COLUMN]).to_numpy()
            # The placeholder fails only where labels are parsed, so scoring still succeeds.
            placeholder = pa.scalar(_AMBIGUOUS_LABEL, pa.large_string())
            labels = pc.if_else(is_ambiguous, placeholder, table[label])
            table = table.set_column(table.column_names.index(label), label, labels)
        row_numbers = np.repeat(line_numbers, row_counts)[keep_mask]
        return table if keep_mask.all() else table.filter(keep_mask), row_numbers

    def build_column_specs(self) -> dict[str, ColumnSpec]:
        specs: dict[str, ColumnSpec] = {}
        for name, column_mapping in self.mapping.columns.items():
            if column_mapping.is_list:
                specs[name] = Field(name=name, kind="list")
            elif name in DEFAULT_MAPPING.columns:
                specs[name] = Field(name=name)
        for name, value_type in self._custom_keys.value_types.items():
            is_served = name in self.mapping.columns or name in self._custom_keys.candidate_keys
            if not (is_served or _AD_KEY_PATTERN.match(name)):
                # It may leak the label, and an exchange's request would not contain it.
                specs[name] = 'is not part of a bid request; to use it, log it inside "candidate"'
            elif value_type is list:
                specs[name] = Field(name=name, kind="list")
        time_reason = "is the timestamp, which a bid request lacks; weekday and hour replace it"
        return specs | _COLUMN_SPECS | dict.fromkeys((TIMESTAMP, self.mapping.time), time_reason)


def detect_format(file: InputFile) -> DataSource | None:
    head = file.read_head()
    if not (re.match(r"\s*\{", head) and '"imp"' in head):
        return None
    if not (_has_request_per_line(head) or _is_bid_request(head)):
        return None
    reader = _RequestLogReader(file)
    return DataSource(
        str(file.path),
        "OpenRTB",
        reader.columns,
        reader.read_chunks,
        row_unit="line",
        column_specs=reader.build_column_specs(),
        missing_column_hint="add it to each line, or set its path under [openrtb.columns]",
        openrtb=reader.mapping,
        find_empty_columns=reader.find_empty_columns,
    )
