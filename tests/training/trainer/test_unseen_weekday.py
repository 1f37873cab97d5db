import numpy as np
import polars as pl
import pytest

from clickodds.features.vocabulary import get_oov_id
from clickodds.inference.onnx_session import COUNTS_INPUT, EMBEDDINGS_INPUT
from clickodds_training.config.settings import Settings
from clickodds_training.data.batches import Subset
from clickodds_training.preprocessing.prepare import prepare_dataset
from clickodds_training.tuning.trained_model import train_model

SUNDAY, DAY_SECONDS, ROW_COUNT = 1_767_484_800, 86_400, 8000


class UnseenFieldSource(Subset):
    """The rows of `source`, with an unseen value in their first field."""

    def take(self, indices):
        batch = super().take(indices)
        batch.lookups[EMBEDDINGS_INPUT].ids[:, 0] = get_oov_id(0)
        if COUNTS_INPUT in batch.tensors:
            batch.tensors[COUNTS_INPUT][:, :, 0] = 0
        return batch


@pytest.mark.parametrize(("model", "column"), [("fm", "ts"), ("statistics", "day_of_week")])
def test_unseen_weekday_scores_like_the_seen_ones(model, column):
    random = np.random.default_rng(3)
    site, seconds = (
        random.integers(40, size=ROW_COUNT),
        random.integers(3 * DAY_SECONDS, size=ROW_COUNT),
    )
    rates = 1 / (1 + np.exp(2.5 - random.normal(0, 1.2, 40)[site]))
    times = SUNDAY + seconds if column == "ts" else seconds // DAY_SECONDS
    log = pl.DataFrame({column: times, "site": site, "click": random.random(ROW_COUNT) < rates})
    settings = Settings(model=model, effort=0, refit=False)
    trained = train_model(prepare_dataset(log, settings), settings)
    rows = trained.data.with_counts().train
    seen, unseen = (
        trained.predict_probabilities(source).mean()
        for source in (rows, UnseenFieldSource(rows, ROW_COUNT))
    )
    assert unseen == pytest.approx(seen, rel=0.015)
