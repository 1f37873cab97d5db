"""Reading the rows of an interaction log as history events."""

from collections.abc import Iterator, Sequence

import polars as pl
import pyarrow as pa

from clickodds.history.events import EventBatch, EventReader
from clickodds_training.io.data_source import find_column
from clickodds_training.io.log_reader import (
    LogReader,
    TableBatch,
    drop_absent_attributes,
    get_column_roles,
)
from clickodds_training.threads import map_in_order


def read_event_batches(
    log: LogReader, reader: EventReader, passthrough_columns: Sequence[str] = ()
) -> Iterator[tuple[TableBatch, EventBatch]]:
    """Yield one event per row, including rows whose user or item is missing."""
    schema = reader.interaction_schema
    for column in (schema.user, schema.item, schema.time, *schema.feedback):
        log.require_column(column, "required for history events")

    def read_events(batch: TableBatch) -> tuple[TableBatch, EventBatch]:
        with batch.add_error_location():
            events = reader.read_events(reader.encoder.read_table(batch.table))
            return batch, reader.require_columns(events, schema.time)

    roles = drop_absent_attributes(
        log, get_column_roles(reader.encoder.schema), schema.item_columns
    )
    roles[schema.time] = "time"
    extra_columns = [name for name in passthrough_columns if not find_column(name, list(roles))]
    return map_in_order(read_events, log.read_batches(roles, extra_columns))


def serialize_events(batch: TableBatch) -> list[bytes]:
    """Serialize each row as the JSON object that `/v1/feedback` accepts."""
    columns = {
        name: table[name]
        for table in (batch.table, batch.passthrough)
        for name in table.column_names
    }
    return pl.DataFrame(pa.table(columns)).write_ndjson().encode().splitlines()
