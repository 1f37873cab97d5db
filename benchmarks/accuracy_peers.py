"""Runs one peer in its own environment, and prints its test probabilities and CPU seconds.

python -m benchmarks.accuracy_peers PEER DIRECTORY SEED

DIRECTORY is the output of `Task.write_peer_files`. Like clickodds, each peer selects its
hyperparameters and its stopping point on 15% of the training rows, the latest ones if they have a
time, and is then refitted on all of them.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, QuantileTransformer

LABEL, VALIDATION_FRACTION, MIN_COUNT, BUCKET_COUNT = "label", 0.15, 2, 20
ArrayPair = tuple[np.ndarray, np.ndarray]
"""The training rows and the evaluation rows."""


@dataclass(frozen=True)
class Split:
    """Training and evaluation rows. A float column is numeric, and any other is categorical."""

    train: pd.DataFrame
    labels: np.ndarray
    evaluation: pd.DataFrame
    seed: int

    @cached_property
    def categorical_columns(self) -> list[str]:
        return list(self.train.select_dtypes(exclude=float))

    @cached_property
    def category_ids(self) -> ArrayPair:
        """Id 0 is a rare or unseen value."""
        train, evaluation = (
            rows[self.categorical_columns] for rows in (self.train, self.evaluation)
        )
        frequent_values = [
            sorted(column.value_counts().loc[lambda counts: counts >= MIN_COUNT].index)
            for _, column in train.items()
        ]
        encoder = OrdinalEncoder(
            categories=frequent_values, handle_unknown="use_encoded_value", unknown_value=-1
        ).fit(train)
        return tuple(encoder.transform(rows).astype(int) + 1 for rows in (train, evaluation))

    @cached_property
    def numbers(self) -> ArrayPair:
        return tuple(
            rows.drop(columns=self.categorical_columns).to_numpy(float)
            for rows in (self.train, self.evaluation)
        )

    @cached_property
    def ranks(self) -> ArrayPair:
        """The numbers' quantile ranks, centered on 0, which also stands for a missing number."""
        if not self.numbers[0].size:
            return self.numbers
        transformer = QuantileTransformer(random_state=self.seed).fit(self.numbers[0])
        return tuple(np.nan_to_num(transformer.transform(rows) - 0.5) for rows in self.numbers)

    @cached_property
    def ids(self) -> ArrayPair:
        """The category ids and the numbers' buckets, for models that cannot split on a number."""
        buckets = (((ranks + 0.5) * BUCKET_COUNT).astype(int) for ranks in self.ranks)
        return tuple(map(np.hstack, zip(self.category_ids, buckets, strict=True)))


# For one hyperparameter setting, the probabilities at each early-stopping checkpoint.
Predictions = Iterator[np.ndarray]


def fit_logistic_regression(split: Split, inverse_regularization: float) -> Predictions:
    from sklearn.linear_model import LogisticRegression

    encoder = OneHotEncoder(handle_unknown="ignore")
    model = LogisticRegression(C=inverse_regularization, max_iter=1000)
    model.fit(encoder.fit_transform(split.ids[0]), split.labels)
    yield model.predict_proba(encoder.transform(split.ids[1]))[:, 1]


def fit_lightgbm(split: Split, leaf_count: int, smoothing: float) -> Predictions:
    import lightgbm as lgb

    settings = {
        "objective": "binary",
        "learning_rate": 0.05,
        "num_leaves": leaf_count,
        "verbose": -1,
    }
    settings |= {"cat_smooth": smoothing, "min_data_per_group": 20, "feature_fraction": 0.7}
    settings |= {"seed": split.seed, "num_threads": 1}
    fields = list(range(len(split.categorical_columns)))
    train, evaluation = map(np.hstack, zip(split.category_ids, split.numbers, strict=True))
    rows = lgb.Dataset(train, split.labels, categorical_feature=fields, params=settings)
    booster, logits = lgb.Booster(settings, rows), 0
    for start_iteration in range(0, 1500, 15):
        for _ in range(15):
            booster.update()
        logits += booster.predict(evaluation, start_iteration=start_iteration, raw_score=True)
        yield 1 / (1 + np.exp(-logits))


def fit_vowpal_wabbit(split: Split, learning_rate: float, use_interactions: bool) -> Predictions:
    from vowpalwabbit import Workspace

    def format_examples(ids: np.ndarray, ranks: np.ndarray) -> Iterator[str]:
        for row_ids, row_ranks in zip(ids.tolist(), ranks.tolist(), strict=True):
            categories = (f"|{chr(65 + field)} {value}" for field, value in enumerate(row_ids))
            numbers = (f"n{field}:{rank:.3f}" for field, rank in enumerate(row_ranks))
            yield " ".join((*categories, "|0", *numbers))

    def run_workspace(lines: Iterable[str], *options: str) -> None:
        """Pass the examples in a file, which is much faster than one call per row."""
        rows.write_text("\n".join(lines) + "\n")
        common_options = ["--quiet", "--loss_function", "logistic", "-d", str(rows)]
        Workspace(arg_list=[*common_options, *options]).finish()

    signs, rng = 2 * split.labels - 1, np.random.default_rng(split.seed)
    train, evaluation_lines = map(list, map(format_examples, split.ids, split.ranks))
    train = [f"{sign} {line}" for sign, line in zip(signs, train, strict=True)]
    initial_options = [
        "--link",
        "logistic",
        "-b",
        "22",
        *(["-q", "::"] if use_interactions else []),
    ]
    with tempfile.TemporaryDirectory() as directory:
        rows, model, scores = Path(directory, "rows"), f"{directory}/model", f"{directory}/scores"
        for _ in range(8):
            shuffled = (train[index] for index in rng.permutation(len(train)))
            run_workspace(shuffled, *initial_options, "-l", str(learning_rate), "-f", model)
            initial_options = ["-i", model]
            run_workspace(evaluation_lines, *initial_options, "-t", "-p", scores)
            yield np.loadtxt(scores)


def fit_deepfm(split: Split, embedding_dim: int, l2: float, dropout: float) -> Predictions:
    sys.modules["requests"] = MagicMock()  # Prevents an online update check at import.
    from deepctr_torch.inputs import DenseFeat, SparseFeat
    from deepctr_torch.models import DeepFM

    fields = [
        SparseFeat(f"f{index}", int(size), embedding_dim=embedding_dim)
        for index, size in enumerate(np.vstack(split.ids).max(0) + 1)
    ]
    fields += [DenseFeat(f"n{index}") for index in range(split.ranks[0].shape[1])]
    model = DeepFM(
        fields, fields, l2_reg_linear=l2, l2_reg_embedding=l2, dnn_dropout=dropout, seed=split.seed
    )
    model.compile("adam", "binary_crossentropy")
    train, evaluation = (
        [*ids.T, *ranks.T] for ids, ranks in zip(split.ids, split.ranks, strict=True)
    )
    batch_size = 256 if len(split.labels) < 50_000 else 1024
    for _ in range(30):
        model.fit(list(train), split.labels, batch_size=batch_size, verbose=0)
        yield model.predict(list(evaluation), batch_size=4096).ravel()


@dataclass(frozen=True)
class Method:
    predict_by_stage: Callable[..., Predictions]
    grid: list[tuple[Any, ...]]
    early_stopping_rounds: int = 2


METHODS = {
    "sklearn-lr": Method(fit_logistic_regression, [(c,) for c in (0.01, 0.03, 0.1, 0.3, 1, 3)]),
    "lightgbm": Method(
        fit_lightgbm, list(product((7, 31, 127), (10, 50))), early_stopping_rounds=3
    ),
    "vowpal-wabbit": Method(fit_vowpal_wabbit, list(product((0.05, 0.15, 0.5), (False, True))), 1),
    "deepctr-deepfm": Method(fit_deepfm, [(10, 1e-5, 0.0), (10, 0.03, 0.2), (16, 0.5, 0.2)]),
}


def tune_and_predict(
    method: Method, tuning: Split, validation_labels: np.ndarray, final: Split
) -> np.ndarray:
    """Refit with the hyperparameters and the stage that have the lowest validation loss."""
    results = []
    for settings in method.grid:
        losses = []
        for probabilities in method.predict_by_stage(tuning, *settings):
            losses.append(log_loss(validation_labels, probabilities))
            if len(losses) - np.argmin(losses) > method.early_stopping_rounds:
                break
        results.append((min(losses), settings, int(np.argmin(losses))))
    _, settings, stage = min(results)
    return next(islice(method.predict_by_stage(final, *settings), stage, None))


def predict_with_catboost(tuning: Split, validation_labels: np.ndarray, final: Split) -> np.ndarray:
    """Use CatBoost's defaults, which include depth 6, and select only the tree count."""
    from catboost import CatBoostClassifier

    options = {
        "cat_features": final.categorical_columns,
        "random_seed": final.seed,
        "thread_count": 1,
        "verbose": False,
        "allow_writing_files": False,
    }
    tuned = CatBoostClassifier(early_stopping_rounds=50, **options)
    tuned.fit(tuning.train, tuning.labels, eval_set=(tuning.evaluation, validation_labels))
    refitted = CatBoostClassifier(
        iterations=tuned.tree_count_, learning_rate=tuned.learning_rate_, **options
    )
    refitted.fit(final.train, final.labels)
    return refitted.predict_proba(final.evaluation, thread_count=1)[:, 1]


def read_rows(path: Path, numeric_columns: list[str]) -> pd.DataFrame:
    rows = pd.read_csv(path, dtype=object, keep_default_na=False)
    return rows.assign(
        **{name: pd.to_numeric(rows[name]).astype(float) for name in numeric_columns}
    )


def load_splits(
    directory: Path, seed: int, label_columns: str | list[str] = LABEL
) -> tuple[Split, np.ndarray, Split]:
    """Return the tuning split, its validation labels, and the split of all training rows."""
    task = json.loads((directory / "task.json").read_text())
    train, test = (
        read_rows(directory / f"{name}.csv", task["numeric"]) for name in ("train", "test")
    )
    labels, train = train[label_columns].to_numpy(int), train.drop(columns=label_columns)
    tuning_rows, validation_rows, tuning_labels, validation_labels = train_test_split(
        train,
        labels,
        test_size=VALIDATION_FRACTION,
        random_state=seed,
        shuffle=not task["has_time"],
    )
    return (
        Split(tuning_rows, tuning_labels, validation_rows, seed),
        validation_labels,
        Split(train, labels, test[train.columns], seed),
    )


def main() -> None:
    peer, start_seconds = sys.argv[1], time.process_time()
    arguments = load_splits(Path(sys.argv[2]), int(sys.argv[3]))
    if peer == "catboost":
        probabilities = predict_with_catboost(*arguments)
    else:
        probabilities = tune_and_predict(METHODS[peer], *arguments)
    seconds = time.process_time() - start_seconds
    print(json.dumps({"probabilities": probabilities.tolist(), "seconds": seconds}))


if __name__ == "__main__":
    main()
