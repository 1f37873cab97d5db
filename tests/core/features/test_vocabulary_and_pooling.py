import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds.features.pooling import EmbeddingPooler
from clickodds.features.vocabulary import Vocabulary
from clickodds.schema.fields import Field, Schema

# The largest hashes all start probing at the last slot, which tests wraparound.
HASH = st.integers(1, 2**64 - 1) | st.integers(2**64 - 50, 2**64 - 1)


@given(st.lists(HASH, unique=True, max_size=40), st.lists(HASH, max_size=10))
def test_vocabulary_lookup_matches_dict(known, others):
    vocabulary = Vocabulary.build(np.array(known, np.uint64), field_count=2)
    expected_ids = {value_hash: 3 + index for index, value_hash in enumerate(known)} | {0: 0}
    queries = [0, *known, *others]
    ids = vocabulary.lookup_ids(np.array(queries, np.uint64)[:, None], np.array([2], np.int32))
    assert ids[:, 0].tolist() == [expected_ids.get(value_hash, 2) for value_hash in queries]
    assert vocabulary.get_hashes().tolist() == known


@pytest.mark.parametrize("mode", ["fields", "sum"])
def test_mean_pooling_ignores_padding(mode):
    schema = Schema(fields=(Field(name="tags", kind="list", slots=3), Field(name="city")))
    embedding_table = np.random.default_rng(0).random((6, 4), np.float32)
    ids = np.array([[1, 2, 3, 4], [5, 0, 0, 1], [2, 2, 0, 3]], np.int32)
    expected = np.array(
        [
            [embedding_table[row[:3][row[:3] > 0]].mean(axis=0), embedding_table[row[3]]]
            for row in ids
        ]
    )
    if mode == "sum":
        expected = expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        EmbeddingPooler(schema, mode)(embedding_table, ids), expected, rtol=1e-6
    )
