"""Infers column types from the first rows of a log, or from all of them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from clickodds_training.io.data_source import LogError
from clickodds_training.io.log_reader import LogReader
from clickodds_training.preprocessing.profiling.column_types import ColumnType, TypeInference
from clickodds_training.preprocessing.profiling.sketch import ColumnProfile, LogSketch


@dataclass(frozen=True)
class ProvisionalTypes:
    """Types inferred from the first rows, which the whole log must confirm."""

    inference: TypeInference
    types: Mapping[str, ColumnType]
    empty_columns: tuple[str, ...]


def get_default_decimal_mark(log: LogReader) -> str:
    is_european = any(source.delimiter == ";" for source in log.sources)
    return log.parse_options.decimal or ("comma" if is_european else "point")


def _profile_rows(
    log: LogReader, columns: Collection[str], max_rows: float
) -> tuple[dict[str, ColumnProfile], bool]:
    """Profile the raw text of at least `max_rows` rows. Also return whether the log ended."""
    sketch, row_count = LogSketch(columns), 0
    for batch in log.read_batches({}, sketch.columns) if columns else ():
        if row_count >= max_rows:
            return sketch.get_profiles(), False
        sketch.add_table(batch.passthrough)
        row_count += len(batch)
    return sketch.get_profiles(), True


def infer_from_whole_log(
    log: LogReader, inference: TypeInference, profiles: Mapping[str, ColumnProfile]
) -> dict[str, ColumnType]:
    """Read the columns that `profiles` lacks. Raise `LogError` if a type is ambiguous."""
    unprofiled = [name for name in inference.fields if name not in profiles]
    types = inference.infer_types({**profiles, **_profile_rows(log, unprofiled, float("inf"))[0]})
    for name, column_type in types.items():
        if column_type.error:
            raise LogError(f"{log.name}, column {name!r}: {column_type.error}")
    return types


def infer_from_head(
    log: LogReader, inference: TypeInference, row_count: int
) -> tuple[Mapping[str, ColumnType], ProvisionalTypes | None]:
    """Return types from the first `row_count` rows. They are final if the second result is None."""
    profiles, is_complete = _profile_rows(log, inference.fields, row_count)
    if is_complete:
        return infer_from_whole_log(log, inference, profiles), None
    types = inference.infer_types(profiles)
    is_usable = any(not isinstance(each.spec, str) for each in types.values())
    if not is_usable or any(each.error for each in types.values()):
        return infer_from_whole_log(log, inference, {}), None
    empty_columns = tuple(name for name, profile in profiles.items() if not profile.row_count)
    return types, ProvisionalTypes(inference, types, empty_columns)
