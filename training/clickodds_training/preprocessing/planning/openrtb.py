"""Resolves the OpenRTB mapping for reading a log, and the one to store in the model."""

from collections.abc import Sequence

from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds.inputs.validation import is_probable_typo
from clickodds.schema.fields import Field, Schema
from clickodds.schema.normalization import AMBIGUOUS_NULL_TOKENS
from clickodds.schema.openrtb.mapping import RequestMapping, split_path
from clickodds.schema.openrtb.specification import ATTRIBUTES, ROOT_OBJECT
from clickodds_training.config.data_settings import DataSettings, ParseOptions
from clickodds_training.io.data_source import ColumnSpec, find_column
from clickodds_training.io.log_reader import LogReader


def get_request_mapping(schema: Schema) -> RequestMapping | None:
    """Return a model's mapping for reading logs. Unmapped columns are missing, as in serving."""
    return schema.openrtb and schema.openrtb.with_default_columns(dict.fromkeys(schema.columns, ()))


def resolve_parse_options(settings: DataSettings, previous: Manifest | None) -> ParseOptions:
    """Apply `--time` to the mapping, and default the other options to those of `previous`."""
    mapping, label, date_order = settings.openrtb, settings.label, settings.date_order
    if settings.time and not (mapping and "time" in mapping.model_fields_set):
        mapping = (mapping or RequestMapping()).model_copy(update={"time": settings.time})
    if previous:
        label = label if "label" in settings.model_fields_set else previous.label
        date_order = date_order or previous.reading.spelling.date_order
        if previous_mapping := get_request_mapping(previous.inputs):
            mapping = (mapping or RequestMapping()).merge_with_base(previous_mapping)
    return settings.model_copy(
        update={"openrtb": mapping, "label": label, "date_order": date_order}
    )


def find_unpopulated_columns(log: LogReader) -> dict[str, ColumnSpec]:
    """Return exclusion reasons for the mapped columns that no logged bid request populates.

    Live requests may populate them, which would cause training-serving skew.
    """
    empty_columns = frozenset.intersection(*(source.find_empty_columns() for source in log.sources))
    reasons: dict[str, ColumnSpec] = {}
    if mapping := log.sources[0].openrtb:
        for name in empty_columns:
            if name in mapping.columns and "@" in "".join(mapping.columns[name].paths):
                reasons[name] = (
                    f"needs a timestamp on each line, in {mapping.time!r} or the key set by --time"
                )
            else:
                reasons[name] = "is missing from every request in the log"
    return reasons


def _correct_typos(segments: Sequence[str], parent: str = ROOT_OBJECT) -> tuple[str, ...]:
    """Replace each probable typo in a path by the attribute name in the specification."""
    if not segments or parent not in ATTRIBUTES:
        return tuple(segments)
    name, attributes = segments[0], ATTRIBUTES[parent]
    if name not in attributes:
        name = min((known for known in attributes if is_probable_typo(name, known)), default=name)
    return name, *(_correct_typos(segments[1:], name) if name in attributes else segments[1:])


def _reject_misspelled_paths(column: str, paths: Sequence[str]) -> None:
    """A flat log has no requests to test a path on, so a typo would surface only in serving."""
    segments_by_path = {path: split_path(path) for path in paths if path[0] not in "@="}
    for path, segments in segments_by_path.items():
        if (corrected := _correct_typos(segments)) not in segments_by_path.values():
            raise InputError(
                f"[openrtb.columns] {column}: OpenRTB has no {path}; did you mean "
                f"{'.'.join(corrected)}? If the exchange does send {path}, list both"
            )


def _remove_redundant_offset(mapping: RequestMapping, fields: Sequence[Field]) -> RequestMapping:
    """A field with a `utc_offset` converts `@time` itself, so the mapping must not shift it."""
    if not (mapping.utc_offset and any(field.utc_offset for field in fields)):
        return mapping
    if any({"@weekday", "@hour"} & set(column.paths) for column in mapping.columns.values()):
        raise InputError(
            "[openrtb] utc_offset cannot apply to both @weekday or @hour and a time column "
            "with UTC offsets; exclude one of these columns with --ignore"
        )
    return mapping.model_copy(update={"utc_offset": 0})


def resolve_stored_mapping(
    log: LogReader, settings: DataSettings, fields: Sequence[Field], base: RequestMapping | None
) -> RequestMapping | None:
    """Return the mapping to store in the model, or None if it would populate no field.

    Args:
        base: The mapping of the preset or of the previous version.
    """
    mapping = next((source.openrtb for source in log.sources if source.openrtb), None)
    if mapping is None:
        overrides = settings.openrtb or RequestMapping()
        for name, column_mapping in overrides.columns.items():
            log.require_column(name, "listed in [openrtb.columns]")
            part_paths = [path for part in column_mapping.parts for path in part]
            _reject_misspelled_paths(name, [*column_mapping.paths, *part_paths])
        mapping = overrides.merge_with_base(base)
        columns = {
            find_column(name, log.columns) or name: column_mapping
            for name, column_mapping in mapping.columns.items()
        }
        times = {field.column: "@time" for field in fields if field.derive in ("weekday", "hour")}
        tokens = tuple(
            token
            for token in AMBIGUOUS_NULL_TOKENS
            if token in mapping.literal_tokens
            or any(token not in field.normalization.null_tokens for field in fields)
        )
        mapping = mapping.model_copy(update={"columns": columns, "literal_tokens": tokens})
        mapping = mapping.with_default_columns(times)
        mapping = _remove_redundant_offset(mapping, fields)
    mapped = [mapping.columns[field.column] for field in fields if field.column in mapping.columns]
    if any(column_mapping.reads_request for column_mapping in mapped):
        return mapping
    if settings.openrtb:
        names = ", ".join(dict.fromkeys(field.column for field in fields))
        raise InputError(f"[openrtb.columns] fills none of the model's columns: {names}")
    return None
