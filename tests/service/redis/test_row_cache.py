import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds_service.redis.row_cache import RowCache, create_row_cache, deduplicate_ids


@given(st.lists(st.one_of(st.integers(0, 9), st.integers(0, 2**31 - 1)), max_size=60))
def test_deduplicate_ids_returns_unique_ids_with_padding_first(values):
    ids = np.array([values], np.int32)
    unique_ids, inverse_indices = deduplicate_ids(ids)
    assert unique_ids.tolist() == list(dict.fromkeys([0, *values]))
    assert np.array_equal(unique_ids[inverse_indices], ids)


@pytest.mark.parametrize("capacity_bytes", [200, 3000, 11_999, 12_000])
def test_cache_respects_capacity_and_is_prefilled_with_first_rows(tmp_path, capacity_bytes):
    table = np.random.default_rng(0).random((1000, 3), np.float32)
    create_row_cache(tmp_path, np.array_split(table, 13), len(table), capacity_bytes)
    used_bytes = sum(file.stat().st_size for file in tmp_path.glob("*.rows"))
    assert 0.9 * capacity_bytes <= used_bytes <= capacity_bytes
    cache = RowCache(tmp_path, table.shape[1])
    assert cache.is_complete == (capacity_bytes == table.nbytes)
    if cache.is_complete:
        assert np.array_equal(cache.pinned_rows, table)
    else:
        rows, miss_indices = cache.gather_rows(np.arange(1000, dtype=np.int32))
        hit_count = miss_indices[0]
        assert miss_indices.tolist() == list(range(hit_count, 1000))
        assert hit_count > 0.8 * capacity_bytes / table[0].nbytes
        assert np.array_equal(rows[:hit_count], table[:hit_count])
