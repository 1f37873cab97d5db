"""The compiled loops of `Encoder`, and the field table that drives them."""

import numpy as np

from clickodds.arrays import ByteArray, Float64Array, HashArray, IdArray, Int64Array
from clickodds.inputs.raw_batch import ABSENT
from clickodds.kernels.derivations import DERIVATIONS, derive_value
from clickodds.kernels.field_values import (
    EXTRA_NULL_TOKENS,
    hash_category,
    hash_items,
    needs_rewrite,
    pack_rules,
    trim_value,
)
from clickodds.kernels.hashing import hash_name, load_partial_word, mix_hash
from clickodds.kernels.jit import kernel
from clickodds.kernels.normalization import NOT_A_NUMBER, hash_value, parse_number
from clickodds.kernels.timestamps import IGNORE_UTC_OFFSETS, TIME_FORMATS
from clickodds.schema.fields import Schema

_CATEGORICAL, _NUMERIC, _MULTI_VALUED, _DERIVED, _VECTOR = range(5)
_ENCODING_BY_KIND = {
    "category": _CATEGORICAL,
    "number": _NUMERIC,
    "list": _MULTI_VALUED,
    "text": _MULTI_VALUED,
    "vector": _VECTOR,
}
# Column indices of the field table.
_ENCODING, COLUMN, _SLOT_START, _SLOT_END, _BOUNDARY_START, _BOUNDARY_END = range(6)
DERIVATION, TIME_FORMAT, UTC_OFFSET, _SEED, RULES = range(6, 11)
# Error codes; 0 is success.
ROUNDED_ID, INVALID_NUMBER, INVALID_TIMESTAMP = range(1, 4)
HAS_DEFERRED_VALUES = -1
"""Not an error: the first slot of each value that `rewrite_text` may change is 0."""

CACHE_ENTRIES_PER_FIELD = 512
_ROW_BLOCK_SIZE = 256


def build_field_table(schema: Schema) -> Int64Array:
    """Describe each field as one row of integers, since a kernel cannot read a `Schema`.

    The COLUMN of a text field indexes the tokenized text fields, not the input columns.
    """
    text_fields = [field for field in schema.fields if field.kind == "text"]
    boundary_offsets = np.cumsum([0, *(len(field.edges) for field in schema.fields)]).tolist()
    rows = [
        (
            _DERIVED if field.derive else _ENCODING_BY_KIND[field.kind],
            text_fields.index(field)
            if field.kind == "text"
            else schema.columns.index(field.column),
            *schema.slot_offsets[index : index + 2],
            *boundary_offsets[index : index + 2],
            DERIVATIONS.index(field.derive) if field.derive else 0,
            TIME_FORMATS.index(field.time_format),
            IGNORE_UTC_OFFSETS if field.utc_offset is None else field.utc_offset,
            hash_name(field.name) >> 1,
            pack_rules(field.normalization),
        )
        for index, field in enumerate(schema.fields)
    ]
    return np.array(rows, np.int64)


@kernel
def _compute_cache_key(data: ByteArray, start: int, end: int) -> tuple[int, np.uint64, np.uint64]:
    """For a value of 1 to 15 bytes, return its cache index and two words that identify it."""
    head = load_partial_word(data, start, min(end, start + 8))
    tail = load_partial_word(data, max(start, end - 7), end)
    tail |= np.uint64(end - start) << np.uint64(56)
    index = mix_hash(head, tail << np.uint64(1)) % np.uint64(CACHE_ENTRIES_PER_FIELD)
    return np.int64(index), head, tail  # type: ignore[return-value]


@kernel
def hash_fields(
    data: ByteArray,
    spans: Int64Array,
    field_table: Int64Array,
    boundaries: Float64Array,
    context_hashes: HashArray,
    scratch: ByteArray,
    hash_cache: HashArray,
    hashes: HashArray,
) -> tuple[int, int, int]:
    """Fill `hashes`. Return an error code and the row and field index of the error.

    `context_hashes` and `hash_cache` are disabled if empty. Iterating by field makes branches
    predictable, and iterating in blocks of rows keeps their text in the CPU cache.
    """
    result = 0
    for block_start in range(0, len(spans), _ROW_BLOCK_SIZE):
        for field in range(len(field_table)):
            spec = field_table[field]
            encoding, column, seed = spec[_ENCODING], spec[COLUMN], np.uint64(spec[_SEED])
            slot, slot_end, rules = spec[_SLOT_START], spec[_SLOT_END], spec[RULES]
            for row in range(block_start, min(block_start + _ROW_BLOCK_SIZE, len(spans))):
                if len(context_hashes) and spans[row, column, 0] == ABSENT:
                    for context_slot in range(slot, slot_end):
                        hashes[row, context_slot] = context_hashes[0, context_slot]
                    continue
                start, end = spans[row, column, 0], spans[row, column, 1]
                cache_index, head, tail = -1, np.uint64(0), np.uint64(0)
                if len(hash_cache) and encoding != _MULTI_VALUED and 0 < end - start < 16:
                    cache_index, head, tail = _compute_cache_key(data, start, end)
                    cache_index += field * CACHE_ENTRIES_PER_FIELD
                    if hash_cache[cache_index, 0] == head and hash_cache[cache_index, 1] == tail:
                        hashes[row, slot] = hash_cache[cache_index, 2]
                        continue
                start, end = trim_value(data, start, end, rules)
                if needs_rewrite(data, start, end, rules):
                    hashes[row, slot], result = 0, HAS_DEFERRED_VALUES
                    continue
                if encoding == _MULTI_VALUED:
                    if hash_items(data, start, end, seed, rules, hashes[row, slot:slot_end]):
                        return ROUNDED_ID, row, field
                elif encoding == _VECTOR:
                    continue  # DenseParser fills its slot.
                elif encoding == _CATEGORICAL or start == end:
                    hashes[row, slot], is_rounded = hash_category(data, start, end, seed, rules)
                    if is_rounded:
                        return ROUNDED_ID, row, field
                elif encoding == _NUMERIC:
                    status, _, value = parse_number(data, start, end, True)
                    if status == NOT_A_NUMBER and rules & EXTRA_NULL_TOKENS:
                        hashes[row, slot], result = 0, HAS_DEFERRED_VALUES
                        continue
                    if status == NOT_A_NUMBER or not np.isfinite(value):
                        return INVALID_NUMBER, row, field
                    bucket = 1
                    for index in range(spec[_BOUNDARY_START], spec[_BOUNDARY_END]):
                        bucket += value > boundaries[index]
                    hashes[row, slot] = mix_hash(seed, np.uint64(bucket)) | np.uint64(1)
                else:
                    length = derive_value(
                        data,
                        start,
                        end,
                        spec[DERIVATION],
                        spec[TIME_FORMAT],
                        spec[UTC_OFFSET],
                        scratch,
                    )
                    if length < 0:
                        return INVALID_TIMESTAMP, row, field
                    hashes[row, slot] = hash_value(scratch, 0, length, seed)[0]
                if cache_index >= 0:
                    hash_cache[cache_index, 0], hash_cache[cache_index, 1] = head, tail
                    hash_cache[cache_index, 2] = hashes[row, slot]
    return result, 0, 0


@kernel
def accumulate_counts(
    hashes: HashArray,
    ids: IdArray,
    field_table: Int64Array,
    missing_hashes: HashArray,
    counts: Float64Array,
) -> None:
    for field in range(len(field_table)):
        slot = field_table[field, _SLOT_START]
        unseen_count = missing_count = 0
        for row in range(len(hashes)):
            is_missing = hashes[row, slot] == missing_hashes[slot]
            missing_count += is_missing
            # Out-of-vocabulary ids are 1 to field_count.
            unseen_count += (ids[row, slot] <= len(field_table)) & ~is_missing
        counts[field, 0] += unseen_count
        counts[field, 1] += missing_count
