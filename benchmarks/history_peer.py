"""LightGBM with engineered history features. history.py runs it in the peers' environment.

python -m benchmarks.history_peer DIRECTORY    prints its metrics on DIRECTORY/test.csv

Like the attention model, it uses only strictly earlier events, tunes its hyperparameters on the
latest 15% of train.csv, and is then refitted on all of it.
"""

import json
import sys
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

FEEDBACK_COLUMNS = ["like", "love", "dislike"]
WINDOW_SIZES = (1, 3, 10, 50, 10**9)


def compute_window_sums(events, key, values, window_sizes):
    """For each window size, yield the count and the sums of the key's preceding events."""
    order = np.lexsort((events["timestamp"], events[key]))
    keys, times = events[key].to_numpy()[order], events["timestamp"].to_numpy()[order]
    sort_keys = keys * 2**32 + times
    key_starts, ends = np.searchsorted(keys, keys), np.searchsorted(sort_keys, sort_keys)
    cumulative_sums = np.vstack([np.zeros(values.shape[1]), np.cumsum(values[order], axis=0)])
    inverse_order = np.argsort(order)
    for window_size in window_sizes:
        starts = np.maximum(key_starts, ends - window_size)
        yield (
            (ends - starts)[inverse_order, None],
            (cumulative_sums[ends] - cumulative_sums[starts])[inverse_order],
        )


def build_features(events, items):
    item_rows = items.set_index("item").loc[events["item"]]
    genres = item_rows["genres"].str.get_dummies("|").to_numpy(float)
    feedback = events[FEEDBACK_COLUMNS].to_numpy(float)
    columns = [genres, item_rows[["year"]].to_numpy(float)]
    for counts, sums in compute_window_sums(events, "user", feedback, WINDOW_SIZES):
        columns.append(sums / np.where(counts, counts, np.nan))
    columns.append(counts)
    by_genre = np.hstack([genres, genres * feedback[:, :1]])
    ((_, sums),) = compute_window_sums(events, "user", by_genre, WINDOW_SIZES[-1:])
    genre_counts, genre_likes = (
        (half * genres).sum(axis=1, keepdims=True) for half in np.hsplit(sums, 2)
    )
    columns += [genre_counts, genre_likes / np.where(genre_counts, genre_counts, np.nan)]
    return np.hstack(columns)


def compute_item_rates(events, training_count):
    """Compute each item's smoothed feedback rates from earlier events in the training set.

    Events after the first `training_count` are excluded, since they update no embedding either.
    """
    counts = np.hstack([np.ones((len(events), 1)), events[FEEDBACK_COLUMNS].to_numpy(float)])
    counts[training_count:] = 0
    ((_, sums),) = compute_window_sums(events, "item", counts, WINDOW_SIZES[-1:])
    prior = events[FEEDBACK_COLUMNS][:training_count].mean().to_numpy()
    return np.hstack([sums[:, :1], (sums[:, 1:] + 3 * prior) / (sums[:, :1] + 3)])


def main(data_directory):
    train, test, items = (
        pd.read_csv(data_directory / f"{name}.csv") for name in ("train", "test", "items")
    )
    start_time = time.perf_counter()
    events = pd.concat([train.sort_values("timestamp", kind="stable"), test], ignore_index=True)
    base_features, labels = build_features(events, items), events["like"].to_numpy()
    validation_start, test_start = round(0.85 * len(train)), len(train)
    matrix = np.hstack([base_features, compute_item_rates(events, validation_start)])
    trials = []
    for leaf_count in (7, 15, 31):
        settings = {"objective": "binary", "num_leaves": leaf_count, "learning_rate": 0.05}
        settings |= {"min_data_in_leaf": 100, "feature_fraction": 0.7, "verbose": -1}
        model = lightgbm.train(
            settings,
            lightgbm.Dataset(matrix[:validation_start], labels[:validation_start]),
            2000,
            valid_sets=[
                lightgbm.Dataset(
                    matrix[validation_start:test_start], labels[validation_start:test_start]
                )
            ],
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
        )
        loss = model.best_score["valid_0"]["binary_logloss"]
        trials.append((loss, model.best_iteration, settings))
    loss, rounds, settings = min(trials, key=lambda trial: trial[0])
    matrix = np.hstack([base_features, compute_item_rates(events, test_start)])
    model = lightgbm.train(
        settings, lightgbm.Dataset(matrix[:test_start], labels[:test_start]), rounds
    )
    scores = model.predict(matrix[test_start:])
    metrics = {
        "auc": roc_auc_score(labels[test_start:], scores),
        "log_loss": log_loss(labels[test_start:], scores),
        "validation_log_loss": loss,
        "seconds": time.perf_counter() - start_time,
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
