"""Writes a sequence of model updates as delta versions, and compacts their chain."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from clickodds.arrays import BoolArray, Float32Array, HashArray, IdArray
from clickodds.artifacts.bundle import (
    EMBEDDING_TABLE_FILE,
    NETWORK_FILE,
    RANKING_FILE,
    SAMPLES_FILE,
    TABLE_FILES,
    VOCABULARY_FILE,
    WEIGHTS_FILE,
    Bundle,
    commit_bundle,
    compute_checksum,
    write_manifest,
)
from clickodds.artifacts.delta import DELTA_FILE, TableDelta
from clickodds.artifacts.manifest import BundleMetadata, DeltaInfo, Manifest
from clickodds.artifacts.versions import get_next_sequence, list_versions
from clickodds.features.vocabulary import PADDING_ID, get_first_value_id
from clickodds.filesystem import create_staging_directory
from clickodds.inference.scorer import Scorer

# A snapshot is written when the chain is larger than a snapshot, within these limits. The maximum
# bounds a new replica's startup time; the minimum keeps rollback targets for a small model.
MIN_CHAIN_LENGTH, MAX_CHAIN_LENGTH = 20, 200
LEARNER_FILE = "learner.npz"
"""The parameters that the learner changed, which override those of `WEIGHTS_FILE`."""
_REPLACEABLE_FILES = {NETWORK_FILE, RANKING_FILE, WEIGHTS_FILE, LEARNER_FILE}
_REPLACEABLE_METADATA = {"calibration", "base_rate", "metrics", "targets"}


@dataclass(frozen=True)
class ModelUpdate:
    table: TableDelta
    cursor: str = ""
    """The position in the event stream up to which this update has learned."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Replacement files. A network without a ranking graph removes the parent's ranking graph."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Replacement values of `BundleMetadata` fields."""


class DeltaWriter:
    """Holds a copy of the latest version, from which it scores samples and writes snapshots."""

    def __init__(self, parent: Bundle, max_chain_length: int = MAX_CHAIN_LENGTH) -> None:
        self.manifest = manifest = parent.manifest
        """The parent of the next version."""
        self._max_chain_length = max_chain_length
        self._scorer = Scorer(parent)
        self._table: Float32Array = parent.load_embedding_table().copy()
        """May have spare rows after `manifest.table.rows`."""
        self._files = {
            name: (parent.path / name).read_bytes() for name in manifest.files.keys() - TABLE_FILES
        }
        self._is_used: BoolArray = np.zeros(len(self._table), np.bool_)
        self._is_used[: get_first_value_id(len(manifest.inputs.fields))] = True
        self._is_used[self._scorer.vocabulary.entries[:, 2]] = True

    def list_unused_ids(self) -> IdArray:
        """Return the rows that added hashes can reuse, in ascending order."""
        return np.flatnonzero(~self._is_used[: self.manifest.table.rows]).astype(np.int32)

    def write_version(self, model_directory: Path, update: ModelUpdate) -> Manifest:
        """Add the next version to `model_directory`, which must contain its parent."""
        sequence = get_next_sequence(self.manifest.version, list_versions(model_directory))
        with self.stage_version(model_directory, update, sequence) as staged:
            return commit_bundle(staged).manifest

    @contextmanager
    def stage_version(
        self, directory: Path, update: ModelUpdate, sequence: int, *, force_snapshot: bool = False
    ) -> Iterator[Bundle]:
        """Yield the next version, staged in `directory`. If the block raises, nothing changes.

        Raises:
            ValueError: `update` is inconsistent with the parent, or has a non-finite value.
        """
        delta, metadata = update.table, self._build_metadata(update)
        delta.validate(metadata.table)
        self._reserve_rows(metadata.table.rows)
        expired_ids = self._validate_changes(delta)
        previous_rows = self._table[delta.row_ids]
        self._table[delta.row_ids] = delta.rows
        try:
            with create_staging_directory(directory) as staging_path:
                files = self._files | dict(update.files)
                if NETWORK_FILE in update.files and RANKING_FILE not in update.files:
                    files.pop(RANKING_FILE, None)
                scorer = self._write_changes(staging_path, update, files, metadata)
                info = self._build_delta_info(staging_path, files, update.cursor, sequence)
                if force_snapshot or self._needs_snapshot(info):
                    info = info.model_copy(update={"is_snapshot": True, "inherited_files": ()})
                    for name, content in files.items():
                        (staging_path / name).write_bytes(content)
                    np.save(staging_path / EMBEDDING_TABLE_FILE, self._table[: metadata.table.rows])
                    np.save(staging_path / VOCABULARY_FILE, scorer.vocabulary.entries)
                inherited = {name: self.manifest.files[name] for name in info.inherited_files}
                staged = write_manifest(staging_path, metadata, info, inherited)
                yield staged
        except BaseException:
            self._table[delta.row_ids] = previous_rows
            raise
        self._is_used[expired_ids] = False
        self._is_used[delta.added_ids] = True
        self.manifest, self._scorer, self._files = staged.manifest, scorer, files

    def _build_metadata(self, update: ModelUpdate) -> BundleMetadata:
        for names, replaceable in (
            (update.files.keys(), _REPLACEABLE_FILES),
            (update.metadata.keys(), _REPLACEABLE_METADATA),
        ):
            if unsupported := names - replaceable:
                raise ValueError(
                    f"a delta cannot replace {min(unsupported)!r}; supported: {sorted(replaceable)}"
                )
        table = self.manifest.table
        row_count = max(table.rows, int(update.table.added_ids.max(initial=0)) + 1)
        values = {name: getattr(self.manifest, name) for name in BundleMetadata.model_fields}
        values["table"] = table.model_copy(update={"rows": row_count})
        return BundleMetadata(**values | dict(update.metadata))

    def _reserve_rows(self, row_count: int) -> None:
        if row_count > len(self._table):
            added_count = row_count + row_count // 8 - len(self._table)
            self._table = np.pad(self._table, ((0, added_count), (0, 0)))
            self._is_used = np.pad(self._is_used, (0, added_count))

    def _find_ids(self, hashes: HashArray) -> IdArray:
        absent_ids = np.array([PADDING_ID], np.int32)
        column = np.ascontiguousarray(hashes[:, None])
        return self._scorer.vocabulary.lookup_ids(column, absent_ids)[:, 0]

    def _validate_changes(self, delta: TableDelta) -> IdArray:
        """Return the ids of the expired hashes. Raises ValueError."""
        for name in ("row_ids", "added_ids", "added_hashes"):
            values = np.sort(getattr(delta, name))
            if (values[1:] == values[:-1]).any():
                raise ValueError(f"{name} has a duplicate")
        expired_ids, existing_ids = map(self._find_ids, (delta.expired_hashes, delta.added_hashes))
        used_ids = delta.added_ids[self._is_used[delta.added_ids]]
        for is_valid, message in (
            (np.isfinite(delta.rows), "rows has a non-finite value"),
            (expired_ids, "expired_hashes has a hash that is not in the vocabulary"),
            (delta.added_hashes, "added_hashes has 0, which denotes padding"),
            (
                np.isin(existing_ids[existing_ids != PADDING_ID], expired_ids),
                "added_hashes has a hash that is already in the vocabulary",
            ),
            (np.isin(used_ids, expired_ids), "added_ids has an id that is in use"),
            (np.isin(delta.added_ids, delta.row_ids), "added_ids has an id that is not in row_ids"),
        ):
            if not is_valid.all():
                raise ValueError(message)
        return expired_ids

    def _write_changes(
        self, path: Path, update: ModelUpdate, files: dict[str, bytes], metadata: BundleMetadata
    ) -> Scorer:
        """Write what differs from the parent, and update the samples' probabilities in `files`."""
        update.table.save(path / DELTA_FILE)
        (path / SAMPLES_FILE).write_bytes(files[SAMPLES_FILE])
        checksums = {name: self.manifest.files[name] for name in files.keys() & self._files.keys()}
        for name, content in update.files.items():
            if content != self._files.get(name):
                (path / name).write_bytes(content)
                checksums[name] = compute_checksum(path / name)
        entries = self._scorer.vocabulary.entries
        if update.table.changes_vocabulary:
            entries = update.table.update_vocabulary(entries.copy())
        manifest = self.manifest.model_copy(update=dict(metadata) | {"files": checksums})
        scorer = self._scorer.derive_scorer(
            Bundle(path, manifest, arrays={VOCABULARY_FILE: entries})
        )
        table = self._table.view()
        table.flags.writeable = False  # Avoids a second compilation of the pooling kernels.
        probabilities = scorer.predict_stored_samples(table)
        samples = json.loads(files[SAMPLES_FILE]) | {"probabilities": probabilities.tolist()}
        files[SAMPLES_FILE] = json.dumps(samples).encode()
        (path / SAMPLES_FILE).write_bytes(files[SAMPLES_FILE])
        return scorer

    def _build_delta_info(
        self, path: Path, files: dict[str, bytes], cursor: str, sequence: int
    ) -> DeltaInfo:
        stored_sizes = {file.name: file.stat().st_size for file in path.iterdir()}
        chain_length, chain_bytes = 1, sum(stored_sizes.values())
        if (parent := self.manifest.delta) and not parent.is_snapshot:
            chain_length += parent.chain_length
            chain_bytes += parent.chain_bytes
        return DeltaInfo(
            parent=self.manifest.version,
            sequence=sequence,
            parent_snapshot=self.manifest.snapshot,
            inherited_files=tuple(sorted(files.keys() - stored_sizes.keys())),
            chain_length=chain_length,
            chain_bytes=chain_bytes,
            cursor=cursor,
        )

    def _needs_snapshot(self, info: DeltaInfo) -> bool:
        snapshot_bytes = self._table.nbytes + sum(map(len, self._files.values()))
        return info.chain_length >= self._max_chain_length or (
            info.chain_length >= MIN_CHAIN_LENGTH and info.chain_bytes >= snapshot_bytes
        )
