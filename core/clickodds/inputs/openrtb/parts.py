"""Joins related values of a bid request, such as a segment's provider, id and value."""

from clickodds.arrays import ByteArray, Int64Array
from clickodds.inputs.openrtb.scanner import END, NEXT, NOT_FOUND, START
from clickodds.kernels.jit import kernel

# Column indices of the part table, which has one row per alternative path, ordered by _PART.
# _ENCLOSING_NODE lists the instances of the deepest object that the path shares with the item.
_PART, _NODE, _ENCLOSING_NODE, _CONSTANT_START, _CONSTANT_END = range(5)
PART_TABLE_WIDTH = 5
_VALUE_CURSOR, _INSTANCE_CURSOR = range(2)
_PART_SEPARATOR = ord(":")


@kernel
def reset_cursors(
    parts: Int64Array, match_lists: Int64Array, scope: int, cursors: Int64Array
) -> None:
    for index in range(len(parts)):
        for cursor in (_VALUE_CURSOR, _INSTANCE_CURSOR):
            node = parts[index, _NODE + cursor]
            is_unset = node == NOT_FOUND
            cursors[index, cursor] = node if is_unset else match_lists[scope * (node & 1), node, 0]


@kernel
def _find_related_match(matches: Int64Array, item_start: int, cursor: Int64Array) -> int:
    """Return the first value in the instance that contains `item_start`, or NOT_FOUND.

    Items are visited in document order, so the cursors only advance.
    """
    value, instance = cursor[_VALUE_CURSOR], cursor[_INSTANCE_CURSOR]
    if instance == NOT_FOUND:
        return int(value)
    following = matches[instance, NEXT]
    while following != NOT_FOUND and matches[following, START] <= item_start:
        instance, following = following, matches[following, NEXT]
    while value != NOT_FOUND and matches[value, START] < matches[instance, START]:
        value = matches[value, NEXT]
    cursor[_VALUE_CURSOR], cursor[_INSTANCE_CURSOR] = value, instance
    if value == NOT_FOUND or following == NOT_FOUND:
        return int(value)
    return int(value) if matches[value, START] < matches[following, START] else NOT_FOUND


@kernel
def write_parts(
    text: ByteArray,
    matches: Int64Array,
    item_start: int,
    parts: Int64Array,
    cursors: Int64Array,
    output: ByteArray,
    offset: int,
    max_bytes: int,
) -> int:
    """Write one item, of at most `max_bytes`. Return the offset after it."""
    limit, filled_part = offset + max_bytes, -1
    for index in range(len(parts)):
        part = parts[index, _PART]
        if index and part != parts[index - 1, _PART] and offset < limit:
            output[offset] = _PART_SEPARATOR
            offset += 1
        if part == filled_part:
            continue
        start, end = parts[index, _CONSTANT_START], parts[index, _CONSTANT_END]
        if parts[index, _NODE] != NOT_FOUND:
            match = _find_related_match(matches, item_start, cursors[index])
            if match == NOT_FOUND:
                continue
            start, end = matches[match, START], matches[match, END]
        filled_part = part
        offset = copy_truncated(text, start, end, output, offset, limit - offset)
    return offset


@kernel
def copy_truncated(
    text: ByteArray, start: int, end: int, output: ByteArray, offset: int, max_bytes: int
) -> int:
    """Copy at most `max_bytes` of a span. Return the offset after them."""
    if end - start > max_bytes:
        end = start + max_bytes
        while end > start and text[end] & 0xC0 == 0x80:  # Do not split a UTF-8 character.
            end -= 1
    for index in range(end - start):
        output[offset + index] = text[start + index]
    return offset + end - start
