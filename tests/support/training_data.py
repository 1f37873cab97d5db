"""A small synthetic log with known probabilities, and settings that train on it quickly."""

import numpy as np
import polars as pl
import torch

from clickodds_training.config.settings import Settings
from clickodds_training.data.training_data import build_training_data
from clickodds_training.preprocessing.prepare import prepare_dataset
from clickodds_training.tuning.trained_model import train_model

SMALL_MODEL_OPTIONS = {
    "effort": 0,
    "epochs": 3,
    "hidden": (32, 8),
    "factors": 4,
    "refit": False,
    "report": False,
}


def generate_interaction_log(row_count=4000, seed=0, ad_count=8, bias=-1.5):
    """Return a frame and its true click probabilities, which have a site-by-ad interaction."""
    rng = np.random.default_rng(seed)
    site, ad, device = (rng.integers(count, size=row_count) for count in (10, ad_count, 3))
    logits = bias + 0.5 * (device - 1) + np.where(site % 2 == ad % 2, 1.0, -1.0)
    probabilities = 1 / (1 + np.exp(-logits))
    frame = pl.DataFrame(
        {
            "click": (rng.random(row_count) < probabilities).astype(int),
            "site": [f"s{value}" for value in site],
            "ad": [f"a{value}" for value in ad],
            "device": [f"d{value}" for value in device],
            "tags": ["|".join("pqrs"[:count]) for count in rng.integers(1, 5, size=row_count)],
        }
    )
    return frame, probabilities


def prepare_training_data(frame, **options):
    return build_training_data(prepare_dataset(frame, Settings(**options)))


def train_small_model(frame, **options):
    """Run the training pipeline up to the export."""
    settings = Settings(**SMALL_MODEL_OPTIONS | options)
    return train_model(prepare_dataset(frame, settings), settings)


def are_states_equal(first, second):
    return all(map(torch.equal, first.get_tensors(), second.get_tensors()))
