"""A run may resume only from the checkpoints of a run with the same inputs."""

import polars as pl
import pytest

from clickodds_training.config.settings import Settings
from clickodds_training.pipelines.fingerprint import compute_run_fingerprint
from clickodds_training.preprocessing.prepare import prepare_dataset


@pytest.mark.parametrize("change", [pl.col("hide") * -1 + 1, pl.col("timestamp") + 1])
def test_fingerprint_depends_on_history_events(train_events, attention_options, change):
    settings = Settings.load(model="attention", **attention_options)
    log = train_events.head(1000)
    changed = log.with_columns(change)
    first, repeated, corrected = (
        compute_run_fingerprint(prepare_dataset(rows, settings), settings, None)
        for rows in (log, log, changed)
    )
    assert first == repeated != corrected
