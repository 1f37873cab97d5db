"""An exported bundle reproduces the torch model, or it is not committed."""

import numpy as np
import pytest

from clickodds import Predictor
from clickodds.errors import BundleError
from clickodds_training import train
from clickodds_training.data.batches import TensorSource
from clickodds_training.export.bundle_writer import write_bundle
from clickodds_training.export.module import ExportModule
from clickodds_training.models.registry import MODEL_CLASSES
from clickodds_training.models.user_item import UserItemModel
from tests.support.training_data import (
    SMALL_MODEL_OPTIONS,
    generate_interaction_log,
    train_small_model,
)

LOG, _ = generate_interaction_log()
TEST_ROWS, _ = generate_interaction_log(2000, seed=1)
MODEL_NAMES = [name for name, cls in MODEL_CLASSES.items() if not issubclass(cls, UserItemModel)]


@pytest.mark.parametrize("model_name", [*MODEL_NAMES, "auto"])
def test_bundle_reproduces_torch_probabilities(model_name, tmp_path):
    options = SMALL_MODEL_OPTIONS | {"model": model_name, "negative_rate": 0.001, "epochs": 2}
    trained = train(LOG, tmp_path, **options).trained
    predictor = Predictor.load(tmp_path)
    scores = predictor.predict(LOG[trained.dataset.validation.log_indices])
    np.testing.assert_allclose(scores, trained.validation_predictions[1], rtol=1e-4)
    assert scores.std() > 0
    assert predictor.manifest.model == model_name
    assert not predictor.embedding_table[0].any()

    context = TEST_ROWS.row(0, named=True)
    candidates = [context | ad for ad in TEST_ROWS["ad", "tags"][:100].to_dicts()]
    single_row_scores = np.concatenate([predictor.predict([row]) for row in candidates])
    np.testing.assert_allclose(predictor.predict(candidates), single_row_scores, rtol=1e-4)
    if model_name in ("fnn", "deepfm", "dcnv2"):
        assert "ranking.onnx" in predictor.manifest.files


def test_history_bundle_reproduces_torch_probabilities(
    attention_result, attention_predictor, train_events
):
    trained = attention_result.trained
    indices, scorer = trained.dataset.validation.log_indices, attention_predictor.scorer
    scores = attention_predictor.predict(train_events)[indices]
    # After a refit, the served counts include the validation rows.
    ids = scorer.encode(scorer.input_encoder.read_table(train_events)).ids[indices]
    counts = scorer.build_inputs(attention_predictor.embedding_table, ids).tensors["counts"]
    source = TensorSource(trained.data.validation, np.arange(len(ids)), {"counts": counts})
    assert scores == pytest.approx(trained.predict_probabilities(source), abs=1e-5)


def test_graph_that_differs_from_torch_is_not_committed(tmp_path, monkeypatch):
    forward = ExportModule.forward

    def add_error_proportional_to_batch_size(module, embeddings, **inputs):
        return forward(module, embeddings, **inputs) + 1e-7 * embeddings.shape[0]

    monkeypatch.setattr(ExportModule, "forward", add_error_proportional_to_batch_size)
    with pytest.raises(BundleError, match="differs from torch in a batch of 1000"):
        write_bundle(train_small_model(LOG), tmp_path)
    assert not list(tmp_path.iterdir())
