import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest

from clickodds.errors import ClickoddsError
from clickodds_training.preprocessing import cache, prepare
from clickodds_training.preprocessing.build import build_dataset_files
from tests.support.logs import (
    assert_same_rows,
    build_dataset,
    format_csv,
    generate_shop_rows,
    write_file,
)


@pytest.fixture(autouse=True)
def cache_small_logs(tmp_path, monkeypatch):
    monkeypatch.setenv("CLICKODDS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MIN_CACHED_BYTES", 0)


@pytest.fixture
def log_path(tmp_path):
    return write_file(tmp_path / "log.csv", format_csv(generate_shop_rows()))


@pytest.fixture
def build_spy(monkeypatch):
    spy = Mock(side_effect=build_dataset_files)
    monkeypatch.setattr(prepare, "build_dataset_files", spy)
    return spy


def list_entries():
    return [path for path in cache.get_cache_directory().iterdir() if path.is_dir()]


def test_cache_hit_requires_same_files_and_settings(log_path, build_spy):
    first = build_dataset(log_path)
    assert_same_rows(build_dataset(log_path), first)
    assert build_spy.call_count == 1
    build_dataset(log_path, min_count=3)
    stat = log_path.stat()
    write_file(log_path, log_path.read_text().replace("\n0,", "\n1,", 1))
    os.utime(log_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert build_dataset(log_path).train.labels.sum() == first.train.labels.sum() + 1
    assert build_spy.call_count == 3


def test_cache_hit_restores_lookup_tables_and_requires_same_catalog(log_path, build_spy, tmp_path):
    catalog = pl.DataFrame({"city": ["Zürich", "7"], "country": ["CH", "US"]})
    catalog.write_csv(catalog_path := tmp_path / "items.csv")
    settings = {"user": "ad_id", "item": "city"}
    first, cached = (build_dataset(log_path, items=catalog_path, **settings) for _ in range(2))
    assert build_spy.call_count == 1
    assert cached.log is not None
    assert cached.lookup_tables[0].values_parquet == first.lookup_tables[0].values_parquet
    assert cached.lookup_tables[0].hashes.shape == (2, 2)

    modified = catalog.with_columns(country=pl.lit("FR"))
    modified.write_csv(catalog_path)
    for items in (catalog_path, modified):
        hashes = build_dataset(log_path, items=items, **settings).lookup_tables[0].hashes
        assert not np.array_equal(hashes, first.lookup_tables[0].hashes)


def test_eviction_bounds_the_cache_and_keeps_loaded_rows_valid(log_path, monkeypatch):
    first, *_ = (build_dataset(log_path, seed=seed) for seed in range(cache.MAX_ENTRIES + 1))
    assert len(list_entries()) == cache.MAX_ENTRIES
    monkeypatch.setenv("CLICKODDS_CACHE_GB", "0")
    assert_same_rows(build_dataset(log_path, cache=False), first)
    assert list_entries() == []


def test_corrupt_entries_and_orphaned_staging_directories_are_removed(log_path, build_spy):
    build_dataset(log_path)
    (entry,) = list_entries()
    shutil.copytree(entry, entry.with_name(".staging-killed"))
    (entry / "train.ids").write_bytes(b"1234")
    build_dataset(log_path)
    assert build_spy.call_count == 2
    assert list_entries() == [entry]


def test_interrupted_build_is_not_cached(log_path, build_spy):
    def build_and_interrupt(*arguments):
        build_dataset_files(*arguments)
        raise KeyboardInterrupt

    build_spy.side_effect = build_and_interrupt
    with pytest.raises(KeyboardInterrupt):
        build_dataset(log_path)
    assert list_entries() == []


def test_log_modified_during_build_is_not_cached(log_path, build_spy):
    def build_and_modify_log(*arguments):
        build_dataset_files(*arguments)
        write_file(log_path, format_csv(generate_shop_rows(99)))

    build_spy.side_effect = build_and_modify_log
    build_dataset(log_path)
    assert list_entries() == []


def test_concurrent_builds_share_one_entry(log_path):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(build_dataset, [log_path] * 3)
    for other in others:
        assert_same_rows(other, first)
    assert len(list_entries()) == 1


@pytest.mark.parametrize("min_cached_bytes", [0, 1 << 30])
def test_only_write_errors_name_the_cache(log_path, build_spy, monkeypatch, min_cached_bytes):
    monkeypatch.setattr(cache, "MIN_CACHED_BYTES", min_cached_bytes)
    build_spy.side_effect = lambda *_: log_path.with_name("absent.csv").read_bytes()
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        build_dataset(log_path)
    build_spy.side_effect = lambda _, directory: (directory / "absent" / "rows").touch()
    with pytest.raises(ClickoddsError, match="cannot write the encoded rows"):
        build_dataset(log_path)
