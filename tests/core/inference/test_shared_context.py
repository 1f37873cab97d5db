"""Rows that share fields use the ranking graph, and get the same scores as from the network."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds import BundleError, Predictor
from clickodds.artifacts.bundle import RANKING_FILE, Bundle
from clickodds.inference.scorer import INFERENCE_CHUNK_SIZE
from clickodds.inference.shared_context import MIN_SHARED_CONTEXT_ROWS
from clickodds.inputs.python_reader import read_rows
from tests.support.random_model import SCHEMA, add_version, generate_rows

ROWS = generate_rows(INFERENCE_CHUNK_SIZE + MIN_SHARED_CONTEXT_ROWS, seed=3)


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    add_version(model_directory := tmp_path_factory.mktemp("model"))
    return Predictor.load(model_directory)


@given(
    varying_columns=st.sets(st.sampled_from(SCHEMA.columns)),
    row_count=st.integers(MIN_SHARED_CONTEXT_ROWS - 1, len(ROWS)),
    last_row_overrides=st.sampled_from([{}, {"city": "7"}, {"tags": [*ROWS[0]["tags"], "t1"]}]),
)
def test_scores_do_not_depend_on_shared_fields(
    predictor, varying_columns, row_count, last_row_overrides
):
    rows = [ROWS[0] | {name: row[name] for name in varying_columns} for row in ROWS[:row_count]]
    rows[-1] |= last_row_overrides
    scorer = predictor.scorer
    features = scorer.encode(next(read_rows(scorer.encoder, rows)))
    inputs = scorer.build_inputs(predictor.embedding_table, features.ids)
    expected = scorer.session.run(inputs.tensors)
    np.testing.assert_allclose(predictor.predict(rows), expected, atol=1e-6)


def test_candidates_do_not_run_the_full_network(predictor, monkeypatch):
    monkeypatch.setattr(predictor.scorer, "session", None)
    assert predictor.predict([ROWS[0] | {"creative": row["creative"]} for row in ROWS]).std() > 0


def test_ranking_graph_of_another_network_is_rejected(tmp_path):
    bundle, other = (Bundle.open(tmp_path / add_version(tmp_path, seed)) for seed in (0, 1))
    (bundle.path / RANKING_FILE).unlink()
    (bundle.path / RANKING_FILE).write_bytes((other.path / RANKING_FILE).read_bytes())
    with pytest.raises(BundleError, match="failed sample verification"):
        Predictor(bundle)
