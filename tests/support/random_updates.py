"""Random model updates, with a dictionary-based reference implementation of their effect."""

import numpy as np

from clickodds.artifacts.delta import TableDelta
from clickodds.features.vocabulary import get_first_value_id
from clickodds.features.vocabulary_updates import list_entries
from clickodds.learning.delta_writer import ModelUpdate


class RandomLearner:
    """`ids_by_hash` and `table` are the expected state after all generated updates."""

    def __init__(self, bundle, seed=0):
        hashes, ids = list_entries(bundle.load_vocabulary().entries)
        self.ids_by_hash = dict(zip(hashes.tolist(), ids.tolist(), strict=True))
        self.table = bundle.load_embedding_table().copy()
        first_id = get_first_value_id(len(bundle.manifest.inputs.fields))
        self._unused_ids = np.setdiff1d(np.arange(first_id, len(self.table)), ids).tolist()
        self._hashes = hashes.tolist()
        self._random = np.random.default_rng([seed, 1])  # Not the stream of `add_version`.

    def generate_update(self, changed_count=20, added_count=3, expired_count=3, **options):
        random, expired_hashes = self._random, []
        for _ in range(expired_count):
            index = random.integers(len(self._hashes))
            self._hashes[index], self._hashes[-1] = self._hashes[-1], self._hashes[index]
            expired_hashes.append(self._hashes.pop())
            self._unused_ids.append(self.ids_by_hash.pop(expired_hashes[-1]))
        if (growth := added_count - len(self._unused_ids)) > 0:
            self._unused_ids += range(len(self.table), len(self.table) + growth)
            self.table = np.pad(self.table, ((0, growth), (0, 0)))
        added_hashes = random.integers(1, 2**64, added_count, np.uint64)
        added_ids = np.array([self._unused_ids.pop() for _ in added_hashes], np.int32)
        self._hashes += added_hashes.tolist()
        self.ids_by_hash.update(zip(added_hashes.tolist(), added_ids.tolist(), strict=True))
        changed_ids = 1 + random.choice(len(self.table) - 1, changed_count, replace=False)
        row_ids = np.union1d(changed_ids, added_ids).astype(np.int32)
        self.table[row_ids] = random.standard_normal((len(row_ids), self.table.shape[1]))
        expired = np.array(expired_hashes, np.uint64)
        delta = TableDelta(row_ids, self.table[row_ids], added_hashes, added_ids, expired)
        return ModelUpdate(delta, **options)

    def assert_vocabulary_equals(self, vocabulary):
        hashes = np.array(list(self.ids_by_hash), np.uint64)
        ids = vocabulary.lookup_ids(hashes[:, None], np.zeros(1, np.int32))
        assert ids[:, 0].tolist() == list(self.ids_by_hash.values())
        assert np.count_nonzero(vocabulary.entries[:, 2]) == len(hashes)
