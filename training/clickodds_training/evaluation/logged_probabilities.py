"""Reading the probabilities that the service returned from a prediction log or from joined rows."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from clickodds.arrays import Float32Array
from clickodds.errors import InputError
from clickodds.schema.log_columns import LOGGED_PROBABILITY
from clickodds_training.io.data_source import LogError
from clickodds_training.io.log_reader import LogReader, TableBatch
from clickodds_training.io.normalization import ColumnRole
from clickodds_training.io.numbers import parse_number_column


def read_logged_probabilities(
    log: LogReader, labels: Sequence[str], extra_roles: Mapping[str, ColumnRole]
) -> Iterator[tuple[TableBatch, Float32Array]]:
    """Like `score_batches`. The result is [row_count, target_count], NaN where none is logged."""
    names = [f"{LOGGED_PROBABILITY}_{label}" for label in labels]
    if not log.has_column(names[0]):
        names[0] = LOGGED_PROBABILITY
    roles: dict[str, ColumnRole] = dict.fromkeys(filter(log.has_column, names), "number")
    has_probability = False
    for batch in log.read_batches({**extra_roles, **roles}):
        probabilities = np.full((len(batch), len(labels)), np.nan, np.float32)
        with batch.add_error_location():
            for name in roles:
                values = parse_number_column(batch.table, name)
                if (is_invalid := (values < 0) | (values > 1)).any():
                    row = int(is_invalid.argmax())
                    raise InputError(f"{values[row]:g} is not a probability", row=row, field=name)
                probabilities[:, names.index(name)] = values
        has_probability |= not np.isnan(probabilities[:, 0]).all()
        yield batch, probabilities
    if not has_probability:
        raise LogError(f"{log.name}: {names[0]} is empty; specify --rescore to score the rows")
