import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds import Predictor
from clickodds.artifacts.bundle import NETWORK_FILE, RANKING_FILE, Bundle
from clickodds.artifacts.delta import DELTA_FILE, TableDelta
from clickodds.artifacts.versions import find_bundle, list_versions
from clickodds.errors import BundleError
from clickodds.features.vocabulary import Vocabulary
from clickodds.features.vocabulary_updates import list_entries, update_entries
from clickodds.inputs.python_reader import read_rows
from clickodds.learning.delta_writer import DeltaWriter, ModelUpdate
from tests.support.random_model import add_version, generate_rows
from tests.support.random_updates import RandomLearner


@pytest.fixture
def bundle(tmp_path):
    add_version(tmp_path)
    return Bundle.open(tmp_path)


@given(st.lists(st.lists(st.tuples(st.integers(1, 24), st.integers(0, 2)), max_size=12)))
def test_vocabulary_updates_match_a_dictionary(batches):
    entries, expected = np.zeros((1, 3), np.uint32), {}
    for batch in batches:
        # Only four initial slots, one of them the last, so that probes collide and wrap around.
        pairs = [((key % 4 + 1) * 2**62 - key, row_id) for key, row_id in batch]
        hashes = np.array([key for key, _ in pairs], np.uint64)
        entries = update_entries(entries, hashes, np.array([each for _, each in pairs], np.int32))
        expected.update(pairs)
    hashes = np.array(list(expected), np.uint64)[:, None]
    ids = Vocabulary(entries).lookup_ids(hashes, np.zeros(1, np.int32))
    assert ids[:, 0].tolist() == list(expected.values())
    assert len(list_entries(entries)[0]) == np.count_nonzero(list(expected.values()))


def test_every_version_of_a_chain_opens_with_the_expected_state(tmp_path, bundle):
    writer, learner = DeltaWriter(bundle, max_chain_length=5), RandomLearner(bundle)
    for step in range(1, 13):
        update = learner.generate_update(
            added_count=step % 3 * 40, expired_count=step % 4 * 20, cursor=str(step)
        )
        manifest = writer.write_version(tmp_path, update)
        opened = Bundle.open(tmp_path)
        assert (opened.manifest, manifest.delta.cursor) == (manifest, str(step))
        assert manifest.delta.is_snapshot == (step % 5 == 0)
        assert np.array_equal(opened.load_embedding_table(), learner.table)
        learner.assert_vocabulary_equals(opened.load_vocabulary())
    for version in list_versions(tmp_path)[:10]:
        shutil.rmtree(tmp_path / version)
    assert Predictor.load(tmp_path).version == manifest.version


def test_added_value_is_scored_with_its_row_until_it_expires(tmp_path, bundle):
    writer, original = DeltaWriter(bundle), Predictor(bundle)
    rows = [generate_rows(1)[0] | {"city": city} for city in ("new", "7", "unseen")]
    [batch] = read_rows(original.scorer.encoder, rows)
    hashes = original.scorer.encoder.hash_batch(batch)[:1, 0].copy()
    known_row = original.embedding_table[original.scorer.encode(batch).ids[1:2, 0]]
    ids = np.array([bundle.manifest.table.rows], np.int32)
    writer.write_version(tmp_path, ModelUpdate(TableDelta(ids, known_row, hashes, ids)))
    new, known, unseen = Predictor.load(tmp_path).predict(rows)
    assert new == pytest.approx(known) and new != pytest.approx(unseen)
    expiry = TableDelta(ids[:0], known_row[:0], expired_hashes=hashes)
    writer.write_version(tmp_path, ModelUpdate(expiry))
    assert np.array_equal(Predictor.load(tmp_path).predict(rows), original.predict(rows))
    assert writer.list_unused_ids().tolist() == ids.tolist()


def test_replaced_network_is_inherited_and_removes_the_ranking_graph(tmp_path, bundle):
    other = Bundle.open(tmp_path / "other" / add_version(tmp_path / "other", seed=1))
    network = (other.path / NETWORK_FILE).read_bytes()
    writer, learner = DeltaWriter(bundle), RandomLearner(bundle)
    update = learner.generate_update(files={NETWORK_FILE: network}, metadata={"base_rate": 0.25})
    writer.write_version(tmp_path, update)
    manifest = writer.write_version(tmp_path, learner.generate_update())
    assert RANKING_FILE in bundle.manifest.files and RANKING_FILE not in manifest.files
    assert NETWORK_FILE not in manifest.stored_files and manifest.base_rate == 0.25
    opened = Bundle.open(tmp_path)
    assert (opened.path / NETWORK_FILE).read_bytes() == network
    Predictor(opened)


def test_retrained_version_is_newer_than_later_deltas_of_its_predecessor(tmp_path, bundle):
    retrained = add_version(tmp_path, seed=1)
    DeltaWriter(bundle).write_version(tmp_path, RandomLearner(bundle).generate_update())
    assert find_bundle(tmp_path).name == retrained


def test_invalid_update_is_rejected_and_changes_nothing(tmp_path, bundle):
    writer, learner = DeltaWriter(bundle, max_chain_length=1), RandomLearner(bundle)
    update = learner.generate_update()
    delta = update.table
    known_hashes = np.array(list(learner.ids_by_hash)[:3], np.uint64)
    for changes, message in (
        ({"rows": delta.rows * np.float32("nan")}, "non-finite"),
        ({"rows": delta.rows[:, :2]}, "shape"),
        ({"row_ids": delta.row_ids * 0}, "outside the range"),
        ({"row_ids": delta.row_ids * 0 + 1}, "duplicate"),
        ({"expired_hashes": delta.expired_hashes[:0]}, "in use"),
        ({"expired_hashes": delta.added_hashes}, "not in the vocabulary"),
        ({"added_hashes": known_hashes}, "already in the vocabulary"),
        ({"row_ids": delta.row_ids[:0], "rows": delta.rows[:0]}, "not in row_ids"),
    ):
        with pytest.raises(ValueError, match=message):
            writer.write_version(tmp_path, ModelUpdate(replace(delta, **changes)))
    with pytest.raises(ValueError, match="cannot replace 'inputs'"):
        writer.write_version(tmp_path, replace(update, metadata={"inputs": None}))
    abandoned = RandomLearner(bundle, seed=1).generate_update(files={NETWORK_FILE: b"invalid"})
    with pytest.raises(BundleError, match="cannot be loaded"):
        writer.write_version(tmp_path, abandoned)
    writer.write_version(tmp_path, update)
    assert len(list(tmp_path.iterdir())) == 2
    assert np.array_equal(Bundle.open(tmp_path).load_embedding_table(), learner.table)


def test_corrupt_or_missing_ancestor_is_reported(tmp_path, bundle):
    writer, learner = DeltaWriter(bundle), RandomLearner(bundle)
    parent, _ = (writer.write_version(tmp_path, learner.generate_update()) for _ in range(2))
    (tmp_path / parent.version / DELTA_FILE).unlink()
    (tmp_path / parent.version / DELTA_FILE).write_bytes(b"corrupt")
    with pytest.raises(BundleError, match=f"{parent.version} is corrupt"):
        Bundle.open(tmp_path)
    shutil.rmtree(tmp_path / parent.version)
    with pytest.raises(BundleError, match=f"requires version {parent.version}"):
        Bundle.open(tmp_path)
