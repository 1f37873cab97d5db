"""The histories of training rows."""

import numpy as np
import polars as pl

from clickodds.history.event_index import PRESENCE_SIGNAL
from clickodds.inference.history_inputs import SIGNALS_INPUT


def test_history_contains_only_strictly_earlier_events(
    attention_result, attention_options, train_events
):
    trained = attention_result.trained
    signals = trained.data.train.take(np.arange(300)).tensors[SIGNALS_INPUT]
    rows = train_events[trained.dataset.train.log_indices[:300]].iter_rows(named=True)
    events = train_events.unique(["user", "timestamp", "item"])
    for row, event_count in zip(rows, signals[..., PRESENCE_SIGNAL].sum(axis=1), strict=True):
        earlier = events.filter(pl.col("timestamp") < row["timestamp"], user=row["user"])
        assert event_count == min(len(earlier), attention_options["history_length"])


def test_appended_validation_rows_keep_their_histories(attention_result):
    data, indices = attention_result.trained.data, np.arange(50)
    expected = data.validation.take(indices)
    actual = data.with_validation_rows().train.take(len(data.train) + indices)
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_array_equal(actual.tensors[SIGNALS_INPUT], expected.tensors[SIGNALS_INPUT])
