"""Runs DeepCTR-Torch's MMoE in its own environment, and prints its probabilities and CPU seconds.

python -m benchmarks.multi_target_peer DIRECTORY SEED SECONDARY_LABEL...

It is tuned and refitted like the peers in `accuracy_peers`, on the mean log loss of the targets.
"""

import json
import sys
import time
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np

from benchmarks.accuracy_peers import (
    LABEL,
    Method,
    Predictions,
    Split,
    load_splits,
    tune_and_predict,
)


def fit_mmoe(split: Split, l2: float, dropout: float) -> Predictions:
    """Yield flattened [row_count, target_count] probabilities."""
    sys.modules["requests"] = MagicMock()  # Prevents an online update check at import.
    from deepctr_torch.inputs import DenseFeat, SparseFeat
    from deepctr_torch.models import MMOE

    fields = [
        SparseFeat(f"f{index}", int(size), embedding_dim=8)
        for index, size in enumerate(np.vstack(split.ids).max(0) + 1)
    ]
    fields += [DenseFeat(f"n{index}") for index in range(split.ranks[0].shape[1])]
    target_count = split.labels.shape[1]
    model = MMOE(
        fields,
        expert_dnn_hidden_units=(128, 64),
        gate_dnn_hidden_units=(),
        l2_reg_embedding=l2,
        dnn_dropout=dropout,
        seed=split.seed,
        task_types=["binary"] * target_count,
        task_names=[f"t{index}" for index in range(target_count)],
    )
    model.compile("adam", ["binary_crossentropy"] * target_count)
    train, evaluation = (
        [*ids.T, *ranks.T] for ids, ranks in zip(split.ids, split.ranks, strict=True)
    )
    for _ in range(30):
        model.fit(list(train), split.labels, batch_size=1024, verbose=0)
        yield model.predict(list(evaluation), batch_size=4096).ravel()


def main() -> None:
    start_seconds, labels = time.process_time(), [LABEL, *sys.argv[3:]]
    tuning, validation_labels, final = load_splits(Path(sys.argv[1]), int(sys.argv[2]), labels)
    method = Method(fit_mmoe, [(1e-5, 0.0), (0.03, 0.2)], early_stopping_rounds=1)
    probabilities = tune_and_predict(method, tuning, validation_labels.ravel(), final)
    columns = probabilities.reshape(-1, len(labels)).T.tolist()
    print(json.dumps({"probabilities": columns, "seconds": time.process_time() - start_seconds}))


if __name__ == "__main__":
    main()
