"""Deletes users' rows from the streams and from the Parquet log."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickodds.arrays import BoolArray
from clickodds.schema.log_columns import is_logged_column
from clickodds_service.observability.erasure import Erasure, hash_values, select_user_columns
from clickodds_service.outcomes.messages import (
    Checkpoint,
    JoinEntry,
    OutcomeBatch,
    decode_message,
    encode_message,
)
from clickodds_service.outcomes.rows.block import RowBlock
from clickodds_service.outcomes.rows.tables import split_by_layout
from clickodds_service.outcomes.stores.interface import OutcomeStore, Stream, iterate_entries

_MAX_SCAN_COUNT = 4
# In the direction in which rows move, so that a scan does not miss a row that moves meanwhile.
_MESSAGE_TYPES: dict[Stream, Any] = {
    "scored": RowBlock,
    "outcomes": list[OutcomeBatch],
    "joined": JoinEntry,
}


def _find_user_rows(
    names: tuple[str, ...],
    read_column: Callable[[str], Any],
    row_count: int,
    erasures: Sequence[Erasure],
) -> BoolArray:
    """The columnar form of `find_erased_rows`, which hashes each distinct value once."""
    mask = np.zeros(row_count, np.bool_)
    for known_columns in {erasure.columns for erasure in erasures}:
        user_hashes = {each.user_hash for each in erasures if each.columns == known_columns}
        for name in select_user_columns(names, known_columns):
            values, rows = read_column(name), np.arange(row_count)
            if pa.types.is_list(values.type):
                values, rows = pc.list_flatten(values), pc.list_parent_indices(values).to_numpy()
            distinct = values.unique().drop_null()
            is_user = [each in user_hashes for each in hash_values(distinct.to_pylist())]
            users = distinct.filter(pa.array(is_user, pa.bool_()))
            mask[rows[np.asarray(pc.is_in(values, users))]] = True
    return mask


def find_table_rows(table: Any, erasures: Sequence[Erasure]) -> BoolArray:
    names = tuple(
        column.name
        for column in table.schema
        if not is_logged_column(column.name) and not pa.types.is_integer(column.type)
    )
    return _find_user_rows(names, table.column, len(table), erasures)


def _erase_from_block(block: RowBlock, erasures: Sequence[Erasure]) -> bool:
    mask = np.zeros(len(block), np.bool_)
    for reader in split_by_layout(block):
        mask[reader.indices] = _find_user_rows(
            reader.layout.columns[1:], reader.read_field, len(reader.indices), erasures
        )
    if mask.any():
        erased = block.erase_rows(mask)
        block.rows, block.data = erased.rows, erased.data
    return bool(mask.any())


def _erase_from_stream(
    store: OutcomeStore, stream: Stream, erasures: Sequence[Erasure], after_id: int
) -> bool:
    is_changed = False
    for entry in iterate_entries(store, stream, after_id):
        message = decode_message(entry.payload, _MESSAGE_TYPES[stream])
        parts = message if isinstance(message, list) else [message]
        blocks = [part if isinstance(part, RowBlock) else part.block for part in parts]
        if sum(_erase_from_block(block, erasures) for block in blocks):
            store.replace_payload(stream, entry, encode_message(message))
            is_changed = True
    return is_changed


def _invalidate_join_state(store: OutcomeStore) -> None:
    """Change the checkpoint, so that the join cannot commit the rows that it has in memory."""
    while True:
        previous = store.read_value("checkpoint")
        checkpoint = Checkpoint.decode(previous)
        checkpoint.erasure_count += 1
        if store.swap_value("checkpoint", previous, msgspec.msgpack.encode(checkpoint)):
            return


def erase_stream_rows(store: OutcomeStore, erasures: Sequence[Erasure], after_id: int) -> None:
    """Scan until nothing is found, because the join may copy a row before it is invalidated."""
    for _ in range(_MAX_SCAN_COUNT):
        if not sum(_erase_from_stream(store, each, erasures, after_id) for each in _MESSAGE_TYPES):
            break
        _invalidate_join_state(store)
    store.purge_deleted_data()
