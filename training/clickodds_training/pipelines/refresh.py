"""Replacing a model's lookup tables without retraining it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from clickodds.artifacts.bundle import (
    EMBEDDING_TABLE_FILE,
    SAMPLES_FILE,
    TABLE_FILES,
    VOCABULARY_FILE,
    Bundle,
    commit_bundle,
    write_manifest,
)
from clickodds.artifacts.lookup_files import list_lookup_files, save_lookup_tables
from clickodds.artifacts.manifest import BundleMetadata
from clickodds.artifacts.versions import find_bundle, is_bundle
from clickodds.errors import InputError
from clickodds.features.lookup_table import LookupTable
from clickodds.filesystem import create_staging_directory, link_or_copy
from clickodds.inference.predictor import Predictor
from clickodds.inference.scorer import Scorer
from clickodds_training.config.data_settings import ParseOptions
from clickodds_training.io.data_source import LogError, find_column
from clickodds_training.io.log_reader import LogInput, open_log
from clickodds_training.preprocessing.lookup_tables import MIN_MATCH_RATE, read_lookup_table


def refresh_lookups(
    model: str | os.PathLike[str],
    lookup: Mapping[str, LogInput],
    out: str | os.PathLike[str] | None = None,
    *,
    allow_new_keys: bool = False,
) -> Bundle:
    """Write a new version with the weights of `model` and new lookup tables.

    Args:
        lookup: A path or data frame for each key column whose table is replaced.
        out: The model directory. Default: the one that contains `model`.
        allow_new_keys: Accept a table that has almost no key in common with the one it replaces.
    """
    bundle = Bundle.open(model)
    model_directory = Path(out) if out else find_bundle(Path(model)).resolve().parent
    if is_bundle(model_directory):
        raise InputError(f"{out} is a version, which is immutable; pass its model directory")
    manifest, tables = bundle.manifest, _read_tables(bundle, lookup, allow_new_keys)
    predictor = Predictor(bundle)  # Verifies the network before its samples are recomputed.
    lookup_files = {name for files in list_lookup_files(manifest.inputs) for name in files}
    with create_staging_directory(model_directory) as staging:
        for name in manifest.files.keys() - {*lookup_files, *TABLE_FILES, SAMPLES_FILE}:
            link_or_copy(bundle.path / name, staging / name)
        # A delta version has no files of its own for these two.
        np.save(staging / VOCABULARY_FILE, predictor.scorer.vocabulary.entries)
        np.save(staging / EMBEDDING_TABLE_FILE, predictor.embedding_table)
        save_lookup_tables(staging, manifest.inputs, tables)

        samples = json.loads((bundle.path / SAMPLES_FILE).read_bytes())
        (staging / SAMPLES_FILE).write_text(json.dumps(samples))
        scorer = Scorer(Bundle(staging, manifest))
        probabilities = scorer.predict_stored_samples(predictor.embedding_table)
        samples["probabilities"] = probabilities.tolist()
        (staging / SAMPLES_FILE).write_text(json.dumps(samples))

        metadata = {name: getattr(manifest, name) for name in BundleMetadata.model_fields}
        return commit_bundle(write_manifest(staging, BundleMetadata(**metadata)))


def _read_tables(
    bundle: Bundle, lookup: Mapping[str, LogInput], allow_new_keys: bool
) -> list[LookupTable]:
    tables = {table.key: table for table in bundle.load_lookup_tables(with_values=True)}
    keys = [each.key for each in bundle.manifest.inputs.all_lookups if each.columns]
    if not (keys and lookup):
        raise InputError("expected a model trained with --lookup or --items, and a new table")
    stored_options = bundle.manifest.reading.spelling
    options = ParseOptions(
        **stored_options.model_dump(include={"encoding", "decimal", "date_order"})
    )
    for name, data in lookup.items():
        if not (key := find_column(name, keys)):
            raise InputError(f"the model has no table for {name!r}; its keys are {', '.join(keys)}")
        reader, old_table = open_log(data, options), tables[key]
        tables[key] = table = read_lookup_table(reader, old_table.schema)
        match_count = int((table.find_indices(old_table.hashes[:, 0]) >= 0).sum())
        if match_count < MIN_MATCH_RATE * len(old_table.hashes) and not allow_new_keys:
            raise LogError(
                f"{reader.name}: has {match_count:,} of the current table's "
                f"{len(old_table.hashes):,} keys; check the format of {key!r}, "
                "or pass --allow-new-keys"
            )
    return list(tables.values())
