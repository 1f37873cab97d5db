"""A synthetic user-item interaction log, for examples and tests of the history models."""

from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

TOPICS = {
    "cooking": ("soup", "bread", "oven", "суп", "汤"),
    "football": ("goal", "match", "league", "гол", "球"),
    "music": ("song", "album", "tour", "песня", "歌"),
    "travel": ("beach", "flight", "hotel", "пляж", "旅"),
}
_STOP_WORDS = ("the", "new", "best", "today", "why")
_START_TIMESTAMP = 1_700_000_000


def generate_interactions(
    row_count: int, user_count: int, item_count: int, seed: int = 0
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the events, sorted by timestamp, and the item catalog.

    Each user has a preference for each topic and is active for a short period, so the latest rows
    belong to cold-start users, for whom history is the only signal. Many timestamps are tied.
    """
    random, topic_names = np.random.default_rng(seed), list(TOPICS)
    item_topics = random.integers(len(topic_names), size=item_count)
    titles = [
        " ".join([*random.choice(_STOP_WORDS, 2), *random.choice(TOPICS[topic_names[topic]], 2)])
        for topic in item_topics
    ]
    tags = [f"{topic_names[topic]}|{random.choice(['short', 'long'])}" for topic in item_topics]
    catalog = pl.DataFrame(
        {
            "item": np.arange(item_count),
            "title": titles,
            "tags": tags,
            "price": random.gamma(2, 10, item_count).round(2),
        }
    )
    users = random.integers(user_count, size=row_count)
    items = random.integers(item_count, size=row_count)
    user_biases = random.normal(0, 1.5, (user_count, 1))
    preferences = user_biases + random.normal(0, 1.5, (user_count, len(topic_names)))
    item_biases = random.normal(0, 0.7, item_count)
    logits = preferences[users, item_topics[items]] + item_biases[items]
    uniform_samples = random.random(row_count)
    minutes = random.integers(row_count // user_count + 1, size=row_count)
    events = pl.DataFrame(
        {
            "timestamp": _START_TIMESTAMP + 600 * users + 60 * minutes,
            "user": [f"u{user}" for user in users],
            "item": items,
            "like": (uniform_samples < expit(logits)).astype(np.int8),
            "hide": (uniform_samples > expit(logits + 2)).astype(np.int8),
        }
    )
    return events.sort("timestamp", maintain_order=True), catalog


def write_feed(
    output_directory: str | Path,
    row_count: int = 6000,
    user_count: int = 200,
    item_count: int = 300,
) -> None:
    """Write train.csv, test.csv (the latest 20% of the events) and items.csv."""
    events, catalog = generate_interactions(row_count, user_count, item_count)
    directory, test_count = Path(output_directory), row_count // 5
    directory.mkdir(parents=True, exist_ok=True)
    events.head(row_count - test_count).write_csv(directory / "train.csv")
    events.tail(test_count).write_csv(directory / "test.csv")
    catalog.write_csv(directory / "items.csv")
