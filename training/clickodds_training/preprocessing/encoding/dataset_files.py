"""The on-disk representation of a `Dataset`. It is private to one release."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from clickodds.arrays import Int64Array
from clickodds.artifacts.lookup_files import load_lookup_tables, save_lookup_tables
from clickodds.features.lookup_table import LookupTable
from clickodds.features.vocabulary import Vocabulary
from clickodds_training.data.count_statistics import CountStatistics
from clickodds_training.data.dataset import Dataset, DatasetMetadata
from clickodds_training.data.learned_rows import LearnedRows
from clickodds_training.preprocessing.encoding.shuffle import list_optional_arrays, load_rows

SPLIT_NAMES = ("train", "validation")
_METADATA_ADAPTER = TypeAdapter(DatasetMetadata)


def save_dataset(
    directory: Path,
    metadata: DatasetMetadata,
    vocabulary: Vocabulary,
    id_counts: Int64Array,
    lookup_tables: Sequence[LookupTable],
) -> None:
    """Write all files except the encoded rows, which `ExternalShuffler` writes."""
    (directory / "vocabulary").write_bytes(vocabulary.entries.data)
    (directory / "id_counts").write_bytes(id_counts.data)
    (directory / "metadata.json").write_bytes(_METADATA_ADAPTER.dump_json(metadata))
    save_lookup_tables(directory, metadata.schema, lookup_tables)


def _count_rows(path_prefix: Path) -> int:
    return path_prefix.with_suffix(".labels").stat().st_size // np.dtype(np.float32).itemsize


def load_dataset(directory: Path) -> Dataset:
    metadata = _METADATA_ADAPTER.validate_json((directory / "metadata.json").read_bytes())
    schema, summary = metadata.schema, metadata.preprocessing
    optional_arrays = list_optional_arrays(
        summary.weight, len(metadata.labels), summary.is_corrected
    )
    train, validation = (
        load_rows(
            directory / name, _count_rows(directory / name), schema.slot_count, optional_arrays
        )
        for name in SPLIT_NAMES
    )
    return Dataset(
        vocabulary=Vocabulary(np.fromfile(directory / "vocabulary", np.uint32).reshape(-1, 3)),
        id_counts=np.fromfile(directory / "id_counts", np.int64),
        train=train,
        validation=validation,
        learned_rows=LearnedRows.load(directory),
        lookup_tables=load_lookup_tables(schema, lambda name: np.load(directory / name), directory),
        statistics=CountStatistics.load(directory) if summary.counting else None,
        **vars(metadata),
    )
