"""Reads bid requests into a `RawBatch`, with a mapping compiled once for a list of columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import msgspec
import numpy as np

from clickodds.arrays import ByteArray, Int64Array
from clickodds.errors import InputError
from clickodds.inputs.json_reader import MAX_NESTING, TOO_DEEP_MESSAGE
from clickodds.inputs.openrtb import row_writer, scanner
from clickodds.inputs.openrtb.parts import PART_TABLE_WIDTH
from clickodds.inputs.raw_batch import ABSENT, RawBatch
from clickodds.kernels.field_values import pack_rules
from clickodds.kernels.hashing import pad_buffer
from clickodds.kernels.jit import PADDING
from clickodds.kernels.normalization import hash_value
from clickodds.kernels.timestamps import INVALID_TIMESTAMP_MESSAGE, MISSING_TIMESTAMP
from clickodds.schema.normalization import NULL_TOKENS, Normalization
from clickodds.schema.openrtb.mapping import (
    CANDIDATE,
    ID_COLUMNS,
    MIN_ZERO_ID_LENGTHS,
    TIME_PATHS,
    TIMESTAMP,
    WRAPPER_KEYS,
    ColumnMapping,
    RequestMapping,
    split_path,
)
from clickodds.schema.openrtb.specification import ATTRIBUTES, ROOT_OBJECT

NO_MAPPING_MESSAGE = (
    "this model has no OpenRTB mapping, so it cannot score bid requests; train on a log of bid "
    "requests, or define [openrtb.columns] in the file passed to `train --config`"
)
_ERROR_MESSAGES = {
    row_writer.NO_IMPRESSION: "a bid request needs `imp`, a list of at least one impression",
    scanner.TOO_DEEP: TOO_DEEP_MESSAGE,
    scanner.TOO_MANY_IMPRESSIONS: (
        f"a bid request may have at most {scanner.MAX_IMPRESSIONS} impressions"
    ),
}
_VERBATIM_SOURCE = (0, 0, 1, 0, 0, 0)
"""The source table's columns after the node, for a value that is not transformed."""


@dataclass(slots=True)
class ImpressionBatch:
    raw_batch: RawBatch
    """One row per impression. A column that the request does not provide is an empty span."""
    source_kinds: ByteArray
    """[row_count, column_count]: the `row_writer` source kind that provided each value."""
    row_offsets: Int64Array
    """Request `i` has the rows `row_offsets[i]:row_offsets[i + 1]`."""

    def select_rows(self, rows: slice) -> RawBatch:
        """Select impressions to score without candidates.

        A row that has only time-derived values is marked absent, so validation rejects it.
        """
        batch, min_kinds = self.raw_batch, self.source_kinds[rows].min(axis=1)
        if max(min_kinds.tolist()) <= row_writer.CONSTANT:
            return RawBatch(batch.columns, batch.data, batch.spans[rows], True)
        spans = np.where(min_kinds[:, None, None] <= row_writer.CONSTANT, batch.spans[rows], ABSENT)
        return RawBatch(batch.columns, batch.data, spans, False)

    def get_context(self, row: int) -> RawBatch:
        """Return one impression as the shared context of its candidates."""
        unfilled_mask = self.source_kinds[row, :, None] == row_writer.UNFILLED
        spans = np.where(unfilled_mask, ABSENT, self.raw_batch.spans[row : row + 1])
        return RawBatch(self.raw_batch.columns, self.raw_batch.data, spans, False)


def _list_override_paths(column: str) -> Iterator[tuple[str, ...]]:
    """Yield the paths at which a request can set `column` by name, overriding the mapping."""
    if column not in ATTRIBUTES["imp"]:
        yield "imp", column
    yield CANDIDATE, column
    if column not in ATTRIBUTES[ROOT_OBJECT] and column not in WRAPPER_KEYS:
        yield (column,)


class BidRequestReader:
    def __init__(self, mapping: RequestMapping, columns: Sequence[str]) -> None:
        self.columns = tuple(columns)
        self._time_path = mapping.time
        self._constants = bytearray(row_writer.TIME_SCRATCH_BYTES)
        self._min_zero_id_lengths = {} if mapping.keep_zero_ids else MIN_ZERO_ID_LENGTHS
        self._parts: list[tuple[int, ...]] = []
        trie, replacements = scanner.PathTrie(), []
        sources: list[tuple[int, ...]] = []
        mapped_columns = mapping.with_default_columns(ID_COLUMNS).columns
        column_mappings = [mapped_columns.get(name, ColumnMapping(paths=())) for name in columns]
        for column, (name, column_mapping) in enumerate(zip(columns, column_mappings, strict=True)):
            for segments in _list_override_paths(name):
                node = trie.add_path(segments)
                sources.append((column, row_writer.ALL_MATCHES, node, *_VERBATIM_SOURCE))
            for path in column_mapping.paths:
                sources.append((column, *self._compile_path(trie, path, column_mapping)))
            sources.append((column, row_writer.UNFILLED, 0, *_VERBATIM_SOURCE))
            for old, new in column_mapping.values.items():
                encoded = old.encode()
                value_hash = hash_value(pad_buffer(encoded), 0, len(encoded), np.uint64(0))[0]
                replacements.append((column, int(value_hash) >> 1, 0, *self._add_constant(new)))
        time_node = trie.add_path(split_path(mapping.time))
        fallback_time_node = trie.add_path(split_path(TIMESTAMP))
        self._node_count = trie.node_count
        self.root_names = trie.list_root_names()
        """The top-level keys that the mapping reads."""
        null_tokens = tuple(set(NULL_TOKENS).difference(mapping.literal_tokens))
        self._compiled_mapping = (
            trie.build_edge_table(),
            np.array(sources, np.int64),
            np.array(replacements, np.int64).reshape(-1, 5),
            np.cumsum([0, *(len(entry.values) for entry in column_mappings)]),
            np.array([entry.scale for entry in column_mappings], np.float64),
            np.array(self._parts, np.int64).reshape(-1, PART_TABLE_WIDTH),
            time_node,
            fallback_time_node,
            round(mapping.utc_offset * 3_600_000),
            pack_rules(Normalization(null_tokens=null_tokens)),
        )

    def _add_constant(self, text: str) -> tuple[int, int]:
        start = len(self._constants)
        self._constants += text.encode()
        return start, len(self._constants)

    def _compile_path(
        self, trie: scanner.PathTrie, path: str, column_mapping: ColumnMapping
    ) -> tuple[int, ...]:
        """Return a row of the source table, without its column index."""
        node, constant, first_part = 0, (0, 0), len(self._parts)
        min_zero_id_length = 0
        if path in TIME_PATHS:
            kind = row_writer.WEEKDAY + TIME_PATHS.index(path)
        elif path.startswith("="):
            kind, constant = row_writer.CONSTANT, self._add_constant(path[1:])
        else:
            kind = row_writer.ALL_MATCHES if "[]" in path else row_writer.FIRST_MATCH
            if column_mapping.parts:
                node = trie.add_instances(split_path(path))
                self._compile_parts(trie, split_path(path), column_mapping)
            else:
                node = trie.add_path(split_path(path))
                min_zero_id_length = self._min_zero_id_lengths.get(path, 0)
        return kind, node, *constant, 0, first_part, len(self._parts), min_zero_id_length

    def _compile_parts(
        self, trie: scanner.PathTrie, item_segments: tuple[str, ...], column_mapping: ColumnMapping
    ) -> None:
        for part, paths in enumerate(column_mapping.parts):
            for path in paths:
                node = enclosing_node = scanner.NOT_FOUND
                constant = (0, 0)
                if path.startswith("="):
                    constant = self._add_constant(path[1:])
                else:
                    node = trie.add_path(segments := split_path(path))
                    pairs = zip(segments, item_segments, strict=False)
                    shared = [name for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
                    if shared:
                        enclosing_node = trie.add_instances(tuple(shared))
                self._parts.append((part, node, enclosing_node, *constant))

    def read(
        self, requests: Sequence[msgspec.Raw], now: int = MISSING_TIMESTAMP
    ) -> ImpressionBatch:
        """Extract one row per impression.

        Args:
            requests: JSON that msgspec has validated; the kernels do not check syntax.
            now: Epoch milliseconds, used for a request that has no timestamp.

        Raises:
            InputError: Its `row` is the index of the invalid request.
        """
        max_request_bytes, column_count = max(map(len, requests)), len(self.columns)
        scope_count = min(max_request_bytes // 2, scanner.MAX_IMPRESSIONS) + 1
        scratch = (
            np.empty((MAX_NESTING, 2), np.int64),
            np.empty((max_request_bytes + 2, 3), np.int64),  # Two matches per two-byte value.
            np.empty((scope_count, self._node_count, 2), np.int64),
            np.empty((len(self._parts), 2), np.int64),
        )
        row_offsets = np.empty(len(requests) + 1, np.int64)
        growth_factor = 1
        while True:  # The scanner unescapes in place, so a retry needs a fresh copy of the text.
            joined = bytearray(b" ").join([self._constants, *requests, b"," + PADDING])
            text, offset = np.frombuffer(joined, np.uint8), len(self._constants)
            row_capacity = growth_factor * (2 * len(requests) + 6)
            output = np.empty(growth_factor * (len(text) + 2 * row_writer.RESERVE_BYTES), np.uint8)
            spans = np.empty((row_capacity, column_count, 2), np.int64)
            kinds = np.empty((row_capacity, column_count), np.uint8)
            status, request_index = row_writer.write_rows(
                text,
                offset,
                now,
                self._compiled_mapping,
                scratch,
                output,
                spans,
                kinds,
                row_offsets,
            )
            if status != row_writer.BUFFER_FULL:
                break
            growth_factor *= 4
        if status == row_writer.INVALID_TIMESTAMP:
            message = f"the value {INVALID_TIMESTAMP_MESSAGE}"
            raise InputError(message, row=request_index, field=self._time_path)
        if status != row_writer.SUCCESS:
            raise InputError(_ERROR_MESSAGES[status], row=request_index)
        row_count = row_offsets[-1]
        data = output[: spans[row_count - 1, -1, 1] + len(PADDING)]
        batch = RawBatch(self.columns, data, spans[:row_count], True)
        return ImpressionBatch(batch, kinds[:row_count], row_offsets)

    def warm_up(self) -> None:
        """Load the compiled kernel now, instead of during the first request."""
        self.read([msgspec.Raw(b'{"imp":[{}]}')])
