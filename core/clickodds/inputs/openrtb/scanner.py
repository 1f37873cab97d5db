"""A single-pass scanner that records the spans of the mapped values in a bid request.

The mapped paths form a trie. Arrays are flattened, so `"cat": "IAB1"` and `"cat": ["IAB1"]` are
equivalent, and a value of an unexpected type is not an error.
"""

import numpy as np

from clickodds.arrays import ByteArray, Int64Array
from clickodds.inputs.json_reader import (
    MAX_NESTING,
    is_container_start,
    read_scalar,
    read_string,
    skip_separator,
    skip_value,
    skip_whitespace,
)
from clickodds.kernels.field_values import trim_value
from clickodds.kernels.hashing import hash_bytes, hash_name
from clickodds.kernels.jit import kernel
from clickodds.schema.openrtb.mapping import WRAPPER_KEYS

MAX_IMPRESSIONS = 256
NOT_FOUND = -1
TOO_DEEP, TOO_MANY_IMPRESSIONS = -1, -2
# Column indices of a match. A node's matches form a linked list in document order.
START, END, NEXT = range(3)
_ROOT, _IMPRESSION = 0, 1
_INSTANCES_NAME = "\0instances"
_INSTANCES_HASH = np.uint64(hash_name(_INSTANCES_NAME))
_OPEN_OBJECT, _CLOSE_OBJECT = b"{}"


class PathTrie:
    """A trie of paths. Nodes under `imp` have odd ids, so that a kernel can identify them."""

    def __init__(self) -> None:
        self._children = {(_ROOT, name): _ROOT for name in WRAPPER_KEYS} | {
            (_ROOT, "imp"): _IMPRESSION
        }
        self._last_nodes = [_ROOT, _IMPRESSION]

    @property
    def node_count(self) -> int:
        return max(self._last_nodes) + 1

    def add_path(self, segments: tuple[str, ...]) -> int:
        node = _ROOT
        for name in segments:
            if (node, name) not in self._children:
                self._last_nodes[node % 2] += 2
                self._children[node, name] = self._last_nodes[node % 2]
            node = self._children[node, name]
        return node

    def add_instances(self, segments: tuple[str, ...]) -> int:
        """Return a node with one match per object or scalar at `segments`, at its first byte."""
        return self.add_path((*segments, _INSTANCES_NAME))

    def list_root_names(self) -> frozenset[str]:
        return frozenset(name for parent, name in self._children if parent == _ROOT)

    def build_edge_table(self) -> Int64Array:
        """Build an open-addressing hash table from (parent node, name) to the child node."""
        table = np.full((4 << len(self._children).bit_length(), 2), NOT_FOUND, np.int64)
        for (parent, name), child in self._children.items():
            slot = key = hash_name(name) >> 1 ^ parent
            while table[slot % len(table), 1] != NOT_FOUND:
                slot += 1
            table[slot % len(table)] = key, child
        return table


@kernel
def _find_child(edges: Int64Array, parent: int, name_hash: np.uint64) -> int:
    key = np.int64(name_hash >> np.uint64(1)) ^ parent
    slot = key & (len(edges) - 1)
    while edges[slot, 1] != NOT_FOUND and edges[slot, 0] != key:
        slot = (slot + 1) & (len(edges) - 1)
    return edges[slot, 1]  # type: ignore[no-any-return]


@kernel
def _clear_matches(match_lists: Int64Array, scope: int) -> None:
    for node in range(match_lists.shape[1]):
        match_lists[scope, node, 0] = NOT_FOUND


@kernel
def _append_match(
    matches: Int64Array, match: int, match_list: Int64Array, start: int, end: int
) -> None:
    matches[match, START], matches[match, END], matches[match, NEXT] = start, end, NOT_FOUND
    if match_list[0] == NOT_FOUND:
        match_list[0] = match
    else:
        matches[match_list[1], NEXT] = match
    match_list[1] = match


@kernel
def scan_request(
    text: ByteArray,
    offset: int,
    edges: Int64Array,
    stack: Int64Array,
    matches: Int64Array,
    match_lists: Int64Array,
    rules: int,
) -> tuple[int, int]:
    """Scan one valid JSON request. Return the next offset, and the impression count or an error.

    `match_lists[scope, node]` receives the node's first and last match. Scope 0 is the request,
    and scope n is its nth impression. The match of an object is its key.
    """
    node, depth, impression_count, match_count = _ROOT, 0, 0, 0
    name_start = name_end = 0
    _clear_matches(match_lists, 0)
    offset = skip_whitespace(text, offset)
    while True:
        start = end = 0
        value_start, is_object = offset, False
        if node == NOT_FOUND:
            offset = skip_value(text, offset)
            if offset < 0:
                return offset, TOO_DEEP
        elif is_container_start(text[offset]):
            if depth == MAX_NESTING:
                return offset, TOO_DEEP
            is_object = text[offset] == _OPEN_OBJECT
            if is_object and node == _IMPRESSION:
                if impression_count == len(match_lists) - 1:
                    return offset, TOO_MANY_IMPRESSIONS
                impression_count += 1
                _clear_matches(match_lists, impression_count)
            if is_object and match_lists[impression_count * (node & 1), node, 0] == NOT_FOUND:
                start, end = name_start, name_end
            stack[depth, 0], stack[depth, 1] = node, is_object
            depth, offset = depth + 1, offset + 1
        else:
            start, end, offset = read_scalar(text, offset)
            start, end = trim_value(text, start, end, rules)
        scope = impression_count * (node & 1)
        if end > start:
            _append_match(matches, match_count, match_lists[scope, node], start, end)
            match_count += 1
        if is_object or end > start:
            instances = _find_child(edges, node, _INSTANCES_HASH)
            if instances != NOT_FOUND:
                match_list = match_lists[scope, instances]
                _append_match(matches, match_count, match_list, value_start, value_start)
                match_count += 1

        offset = skip_separator(text, offset)
        while depth and text[offset] | 0x20 == _CLOSE_OBJECT:
            depth, offset = depth - 1, skip_separator(text, offset + 1)
        if not depth:
            return offset, impression_count
        node = stack[depth - 1, 0]
        if stack[depth - 1, 1]:
            name_start = offset + 1
            name_end, offset = read_string(text, name_start)
            node = _find_child(edges, node, hash_bytes(text, name_start, name_end, np.uint64(0)))
            offset = skip_whitespace(text, skip_whitespace(text, offset) + 1)
