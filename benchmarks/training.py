"""One epoch of the same network on the same synthetic data: clickodds against DeepCTR-Torch.

python -m benchmarks.training

Both use 16 fields with about 940,000 values, embedding dimension 11, tanh layers of 300 and 100
units, no dropout, batch size 4,096, random initialization and all cores. Reading is not timed.
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch

from benchmarks.peers import DEEPCTR
from benchmarks.target_checker import TargetChecker
from benchmarks.timing import measure_interleaved

ROW_COUNT, VALUE_COUNT = 1_250_000, 1_500_000
EMBEDDING_DIM, HIDDEN_SIZES, BATCH_SIZE = 11, (300, 100), 4096
REPEATS = 3


def compute_log_loss(labels, probabilities):
    return float(-np.log(np.where(labels, probabilities, 1 - probabilities)).mean())


def prepare_synthetic_dataset():
    from clickodds_training.config.settings import Settings
    from clickodds_training.data.synthetic import SyntheticDataGenerator
    from clickodds_training.preprocessing.prepare import prepare_dataset

    frame, _ = SyntheticDataGenerator(value_count=VALUE_COUNT).generate_frame(ROW_COUNT)
    return prepare_dataset(frame, Settings(min_count=1, statistics=False))


def run_clickodds(dataset, precision):
    from clickodds_training.config.hyperparameters import Hyperparameters
    from clickodds_training.data.training_data import build_training_data
    from clickodds_training.trainer.context import TrainerContext
    from clickodds_training.trainer.initialization import initialize_model
    from clickodds_training.trainer.loop import fit_model

    training_data, context = build_training_data(dataset), TrainerContext(precision=precision)
    hyperparameters = Hyperparameters(
        start="random",
        factors=EMBEDDING_DIM - 1,
        hidden=HIDDEN_SIZES,
        dropout=0,
        batch_size=BATCH_SIZE,
    )
    initial_state = initialize_model(hyperparameters, training_data, context)
    # Compiles the kernels.
    fit_model(initial_state, training_data.subsample(4 * BATCH_SIZE), context, epochs=1)
    start_time = time.perf_counter()
    state = fit_model(initial_state, training_data, context, epochs=1).state
    seconds = time.perf_counter() - start_time
    probabilities = 1 / (1 + np.exp(-state.predict_logits(training_data.validation)))
    return {
        "seconds": seconds,
        "log_loss": compute_log_loss(dataset.validation.labels, probabilities),
    }


def run_deepctr(path):
    """Runs in the peer's environment."""
    sys.modules["requests"] = MagicMock()  # Prevents an online update check at import.
    from deepctr_torch.inputs import SparseFeat
    from deepctr_torch.models import WDL

    saved = np.load(path)
    labels, row_count = saved["labels"], int(saved["training_rows"])
    columns = {
        f"field{index}": np.unique(ids, return_inverse=True)[1]
        for index, ids in enumerate(saved["ids"].T)
    }
    features = [SparseFeat(name, ids.max() + 1, EMBEDDING_DIM) for name, ids in columns.items()]
    # Without a wide part this is the FNN. L2 regularization is off, since it halves the speed.
    model = WDL([], features, HIDDEN_SIZES, 0, 0, dnn_activation=torch.nn.Tanh)
    model.compile("adam", "binary_crossentropy")
    train = {name: ids[:row_count] for name, ids in columns.items()}
    start_time = time.perf_counter()
    model.fit(train, labels[:row_count], batch_size=BATCH_SIZE, verbose=0)
    seconds = time.perf_counter() - start_time
    probabilities = model.predict(
        {name: ids[row_count:] for name, ids in columns.items()}, BATCH_SIZE
    )
    return {
        "seconds": seconds,
        "log_loss": compute_log_loss(labels[row_count:], probabilities[:, 0]),
    }


def main():
    from clickodds_training.trainer.steps import supports_bfloat16

    DEEPCTR.install()
    dataset, checker = prepare_synthetic_dataset(), TargetChecker()
    row_count, splits = len(dataset.train), (dataset.train, dataset.validation)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.npz")
        ids, labels = [split.ids for split in splits], [split.labels for split in splits]
        np.savez(
            path, ids=np.concatenate(ids), labels=np.concatenate(labels), training_rows=row_count
        )
        runs = {
            "clickodds": partial(run_clickodds, dataset, "auto"),
            "clickodds, float32": partial(run_clickodds, dataset, "float32"),
            "DeepCTR-Torch": partial(DEEPCTR.run, "-m", "benchmarks.training", path),
        }
        results = measure_interleaved(runs, REPEATS)
    print(
        f"\n{row_count:,} rows, {len(dataset.id_counts):,} ids, {torch.get_num_threads()} threads"
    )
    for name, result in results.items():
        rate, loss = row_count / result["seconds"], result["log_loss"]
        print(f"  {name:<30}{rate:>10,.0f} rows/s   validation log loss {loss:.5f}")
    default, float32, peer = results.values()
    minimum_speedup = 10 if supports_bfloat16(torch.device("cpu")) else 5
    checker.check_target(
        "throughput relative to the peer",
        peer["seconds"] / default["seconds"],
        minimum=minimum_speedup,
    )
    checker.check_target(
        "float32 throughput relative to the peer", peer["seconds"] / float32["seconds"], minimum=5
    )
    checker.check_target(
        "log loss relative to the peer", default["log_loss"] / peer["log_loss"], maximum=1
    )
    checker.exit()


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(run_deepctr(sys.argv[1])))
    else:
        main()
