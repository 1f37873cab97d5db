"""The input columns that `score` copies to its output."""

from collections.abc import Sequence

import pyarrow as pa

from clickodds.serialization import ITEM_SEPARATOR
from clickodds_training.io.data_source import NESTED_COLUMN_REASON, ArrowTable
from clickodds_training.io.delimited import may_contain_byte
from clickodds_training.io.log_reader import LogReader, TableBatch
from clickodds_training.io.output import join_list_items, replace_empty_with_null
from clickodds_training.io.typed_columns import TypedColumnReader


def select_passthrough_columns(log: LogReader, keep: Sequence[str] | None) -> list[str]:
    """Return the columns named in `keep`, or every non-nested column if it is None."""
    if keep is not None:
        return [log.require_column(name, "named in --keep") for name in keep]
    specs = (item for source in log.sources for item in source.column_specs.items())
    nested_columns = {name for name, spec in specs if spec == NESTED_COLUMN_REASON}
    return [name for name in log.columns if name not in nested_columns]


class Passthrough:
    """With `preserve_types`, a column keeps the type that the input stores. Others are text.

    Attributes:
        text_columns: The `passthrough_columns` to request from `LogReader.read_batches`.
    """

    def __init__(self, log: LogReader, keep: Sequence[str] | None, *, preserve_types: bool) -> None:
        self.text_columns = select_passthrough_columns(log, keep)
        self._order = list(log.columns) if keep is None else self.text_columns
        self._typed_reader = None
        if preserve_types:
            self._typed_reader = TypedColumnReader(log.sources, self._order)
            typed_columns = self._typed_reader.schema.names
            self.text_columns = [name for name in self.text_columns if name not in typed_columns]

    def read_columns(self, batch: TableBatch) -> ArrowTable:
        """Call this once for each batch, in order."""
        if self._typed_reader is None:
            return batch.passthrough
        typed = self._typed_reader.read_rows(batch.source, len(batch))
        columns = dict(zip(typed.column_names, typed.columns, strict=True))
        for name in self.text_columns:
            texts = batch.passthrough[name]
            if may_contain_byte(texts, ITEM_SEPARATOR.encode()):
                texts = join_list_items(texts).to_arrow()
            columns[name] = replace_empty_with_null(texts)
        return pa.table({name: columns[name] for name in self._order if name in columns})
