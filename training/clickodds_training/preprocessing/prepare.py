"""The entry point of preprocessing: from files or a data frame to a `Dataset`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.data.dataset import Dataset
from clickodds_training.io.data_source import find_column
from clickodds_training.io.log_reader import LogInput, LogReader, open_log
from clickodds_training.preprocessing import cache
from clickodds_training.preprocessing.build import build_dataset_files
from clickodds_training.preprocessing.planning.openrtb import resolve_parse_options
from clickodds_training.preprocessing.planning.planner import PreprocessingInputs

_ESTIMATED_BYTES_PER_ROW = 256


def prepare_dataset(
    data: LogInput, settings: DataSettings, previous: Bundle | None = None
) -> Dataset:
    """Read, split and encode a log.

    Args:
        previous: The bundle to warm-start from. Its fields are reused, and its vocabulary is
            extended.
    """
    manifest = previous.manifest if previous else None
    if manifest and manifest.reading.negative_rate < 1 and settings.negative_rate is None:
        raise InputError(
            "the previous version was trained with a negative sampling rate of "
            f"{manifest.reading.negative_rate:g}; set --negative-rate for this log "
            "(1 if it is not downsampled)"
        )
    log = open_log(data, resolve_parse_options(settings, manifest))
    inputs = PreprocessingInputs(log, settings, previous, *_open_tables(settings, manifest))

    build_files = partial(build_dataset_files, inputs)
    if log.files:
        size_bytes = sum(path.stat().st_size for path in log.files)
    else:
        size_bytes = _ESTIMATED_BYTES_PER_ROW * len(data)
    if size_bytes < cache.MIN_CACHED_BYTES:
        dataset = cache.build_in_temporary_directory(build_files)
    else:
        dataset = cache.load_or_build(build_files, _create_key_function(inputs))
    return replace(dataset, log=log) if dataset.schema.feed else dataset


def _open_tables(
    settings: DataSettings, previous: Manifest | None
) -> tuple[LogReader | None, dict[str, LogReader]]:
    """Return the item catalog and the other tables. A lookup on the item id is the catalog."""
    feed = previous.inputs.feed if previous else None
    readers = {key: open_log(table, settings) for key, table in settings.lookup.items()}
    item_key = find_column(feed.item if feed else settings.item or "", list(readers))
    if settings.items is None:
        return readers.pop(item_key) if item_key else None, readers
    if item_key:
        raise InputError(f"--items and --lookup {item_key} both set the item catalog; keep one")
    return open_log(settings.items, settings), readers


def _create_key_function(inputs: PreprocessingInputs) -> Callable[[], str] | None:
    """Return None if caching is disabled, or if the log or a lookup table is a data frame."""
    settings, previous = inputs.settings, inputs.previous
    readers = [
        reader
        for reader in (inputs.log, inputs.catalog_reader, *inputs.lookup_readers.values())
        if reader
    ]
    if not (settings.cache and all(reader.files for reader in readers)):
        return None
    parameters = [
        settings.model_dump(mode="json", include=set(DataSettings.model_fields)),
        previous and [previous.manifest.version, "label" in settings.model_fields_set],
    ]
    files = [path for reader in readers for path in reader.files]
    return partial(cache.compute_cache_key, files, parameters)
