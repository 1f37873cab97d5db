import numpy as np
import pyarrow as pa
import pytest

from clickodds import InputError
from clickodds.features.counts import decode_counts, encode_counts, get_group_offsets, pool_counts
from clickodds.features.crosses import CrossHasher
from clickodds.features.encoder import Encoder
from clickodds.inputs.python_reader import read_rows
from clickodds.schema.fields import Field, Schema

SCHEMA = Schema(
    fields=(
        Field(name="price", kind="number", edges=(1, 5), dimension=1),
        Field(name="vector", kind="vector", dimension=3),
        Field(name="tags", kind="list", slots=3),
        Field(name="city"),
    ),
    crosses=(("tags", "city"), ("price", "city")),
)
ENCODER = Encoder(SCHEMA)


def encode_rows(rows, context=None):
    context = context and next(read_rows(ENCODER, [context]))
    encoded = ENCODER.validate_and_hash(next(read_rows(ENCODER, rows)), context)
    return CrossHasher(SCHEMA).expand_rows(encoded)


@pytest.mark.parametrize("vector", [[0.5, -1, 2e-3], "[0.5, -1, 0.002]", "[ 0.5 -1.  2e-3]"])
def test_numbers_and_vectors_become_dense_values(vector):
    hashes, dense = encode_rows([{"price": "2.5", "vector": vector}, {"price": None, "vector": []}])
    np.testing.assert_array_equal(dense, np.float32([[2.5, 0.5, -1, 2e-3], [np.nan] * 4]))
    assert hashes[0, 1] != hashes[1, 1] == ENCODER.missing_hashes[1]


def test_arrow_vectors_match_json_vectors():
    rows = [{"price": 1e300, "vector": [0.25, 1.5, -3e9], "tags": ["a"], "city": "x"}]
    from_arrow = CrossHasher(SCHEMA).expand_rows(
        ENCODER.keys(ENCODER.read_table(pa.Table.from_pylist(rows)))
    )[1]
    np.testing.assert_array_equal(from_arrow, encode_rows(rows)[1])
    assert np.isfinite(from_arrow).all()


def test_context_supplies_absent_dense_values():
    context = {"price": 3, "vector": [1, 2, 3]}
    actual = encode_rows([{"city": "a"}, {"city": "b", "price": 4}], context)
    expected = encode_rows([context | {"city": "a"}, context | {"city": "b", "price": 4}])
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("vector", "message"), [([1, 2], "found 2"), ([1] * 9, "found 9"), ("1,x,3", "not a finite")]
)
def test_invalid_vector_is_rejected(vector, message):
    with pytest.raises(InputError, match=message) as error:
        encode_rows([{"vector": [1, 2, 3]}, {"vector": vector}])
    assert (error.value.row, error.value.field) == (1, "vector")


def test_cross_hash_depends_on_each_field_but_not_on_item_order():
    rows = [(["a", "b"], "x"), (["b", "a"], "x"), (["a"], "x"), (["a", "b"], "y")]
    hashes, _ = encode_rows([{"tags": tags, "city": city} for tags, city in rows])
    crosses = hashes[:, SCHEMA.slot_count].tolist()
    assert crosses[0] == crosses[1]
    assert len(set(crosses)) == 3


def test_counts_survive_float16_and_pool_with_inverse_frequency_weights():
    counts = np.array([[0, 0], [3e9, 1e6], [80, 10], [0, 10]], np.float64)[:, :, None]
    table = np.hstack([np.ones((4, 2), np.float32), encode_counts(counts)])
    np.testing.assert_allclose(decode_counts(table.astype(np.float16), 1), counts, rtol=2e-3)
    ids = np.array([[1, 2, 2, 3, 0, 3, 0, 2]], np.int32)
    pooled = pool_counts(table, ids, get_group_offsets(SCHEMA), 1)[0, :, :, 0].T
    expected = [[3e9, 1e6], [80, 10], [80 / 6, 10], [0, 10], [0, 0], [80, 10]]
    np.testing.assert_allclose(pooled, expected, rtol=1e-5)
