"""The position field: its value reaches the graph as an index, and no network or count sees it."""

import numpy as np

from clickodds.arrays import HashArray
from clickodds.schema.fields import Field, Schema


class PositionIndexer:
    """Moves a row's position from its slot, which becomes missing, to its dense value.

    The dense value is an index into `Field.positions`, their count for any other position, or NaN.
    """

    def __init__(self, schema: Schema, field: Field, value_rows: HashArray) -> None:
        """`value_rows` has one encoded row for each of `field.positions`, then an empty row."""
        self._slot, self._dense_column = schema.get_row_columns(field.name)
        hashes = value_rows[:, self._slot]
        self._missing_hash, order = hashes[-1], np.argsort(hashes)
        self._unseen_index = float(len(field.positions))
        self._sorted_hashes = hashes[order]
        self._indices = np.where(order == len(field.positions), np.nan, order)

    def index_rows(self, hashes: HashArray) -> None:
        values = hashes[:, self._slot]
        ranks = self._sorted_hashes[:-1].searchsorted(values)
        indices = np.where(
            self._sorted_hashes[ranks] == values, self._indices[ranks], self._unseen_index
        )
        hashes[:, self._dense_column] = indices.view(np.uint64)
        hashes[:, self._slot] = self._missing_hash
