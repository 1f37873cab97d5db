"""The effect of pre-training on validation accuracy.

CLICKODDS_TEST_DATA=DIRECTORY python -m benchmarks.pretraining [--sets ...] [--seeds N]
"""

import argparse
import os
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from clickodds_training.config.settings import Settings
from clickodds_training.preprocessing.prepare import prepare_dataset
from clickodds_training.pretraining import hidden_layers as layers
from clickodds_training.tuning.trained_model import train_model

DATASETS = ("ipinyou", "avazu", "movielens-pairs")
# Pre-training also standardizes each layer's input. This control does only that.
SCALING_ONLY = "scaling alone"
_FNN = {"model": "fnn", "preset": "paper", "start": "fm-table"}
_SNN = {"model": "snn-rbm"}
VARIANTS: dict[tuple[str, str], dict[str, Any]] = {
    ("fnn", "none"): _FNN | {"pretraining": ()},
    ("fnn", SCALING_ONLY): _FNN,
    ("fnn", "rbm"): _FNN,
    ("snn", "none"): _SNN | {"pretraining": ()},
    ("snn", SCALING_ONLY): _SNN | {"pretraining_rate": 1e-12},
    ("snn", "rbm"): _SNN,
    ("snn", "dae"): {"model": "snn-dae"},
}


def measure_accuracy(log_path: Path, seed_count: int) -> None:
    datasets = [
        prepare_dataset(log_path, Settings(seed=seed, statistics=False))
        for seed in range(seed_count)
    ]
    for (model, variant), options in VARIANTS.items():
        runs = []
        for seed, dataset in enumerate(datasets):
            settings = Settings.load(**options, seed=seed, effort=0, refit=False, statistics=False)
            with patch.object(
                layers,
                "BASE_LEARNING_RATE",
                0 if variant == SCALING_ONLY else layers.BASE_LEARNING_RATE,
            ):
                trained = train_model(dataset, settings)
            metrics = trained.metrics
            runs.append(
                (metrics["auc"], metrics["log_loss"], trained.fit_results[0].best_record.epoch)
            )
        auc, loss, epoch = map(fmean, zip(*runs, strict=True))
        print(
            f"{log_path.parent.name:<17}{model:<5}{variant:<15}"
            f"AUC {auc:.4f}  log loss {loss:.4f}  best epoch {epoch:.1f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=DATASETS, default=DATASETS)
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds")
    options = parser.parse_args()
    for name in options.sets:
        measure_accuracy(
            Path(os.environ.get("CLICKODDS_TEST_DATA", ""), name, "train.csv"), options.seeds
        )


if __name__ == "__main__":
    main()
