"""Vowpal Wabbit, updated hourly. It runs in its own environment and prints its result as JSON.

python -m benchmarks.online_peer DIRECTORY    which has train.csv and test.csv
"""

import json
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score
from vowpalwabbit import Workspace

_LEARNING_RATES = (0.05, 0.15, 0.5)
_NAMESPACES = {"tab": "t", "user_id": "i", "video_id": "i", "duration_ms": "i"}
"""The other columns are in the namespace a."""
_INTERACTIONS = ((), ("-q", "ti"), ("-q", "ti", "--ignore", "a"))
_VALIDATION_FRACTION = 0.4


def write_examples(rows, path, is_hourly):
    """If hourly, each hour appears without labels and then with. Return the scored lines' mask."""
    lines, is_scored = [], []
    for _, group in rows.groupby("interval"):
        if is_hourly:
            lines += list(group["features"])
        lines += list(np.where(group["label"] == "1", "1 ", "-1 ") + group["features"])
        is_scored += [True] * len(group) * is_hourly + [False] * len(group)
    path.write_text("\n".join(lines) + "\n")
    return np.array(is_scored)


def run_workspace(path, *options):
    """This is the command-line program's driver. Return the CPU seconds."""
    start_time = time.process_time()
    arguments = ["--quiet", "--loss_function", "logistic", "--link", "logistic", "-b", "22"]
    Workspace(arg_list=[*arguments, "-d", str(path), *map(str, options)]).finish()
    return time.process_time() - start_time


def read_rows(path, numeric_columns):
    rows = pd.read_csv(path, dtype=str).fillna("").sort_values("interval", kind="stable")
    features = dict.fromkeys("tia", "")
    for index, name in enumerate(rows.columns.drop(["label", "interval"])):
        values = rows[name].str.replace(r"[\s|:]", "_", regex=True)
        if name in numeric_columns:
            values = (2 * np.log1p(pd.to_numeric(rows[name]))).round().map(str)
        features[_NAMESPACES.get(name, "a")] += f" {index}=" + values
    # A low weight keeps the many attributes from taking most of each update.
    return rows.assign(
        features="|t" + features["t"] + " |i" + features["i"] + " |a:0.2" + features["a"]
    )


def main(directory):
    numeric_columns = json.loads((directory / "task.json").read_text())["numeric"]
    train, test = (read_rows(directory / f"{n}.csv", numeric_columns) for n in ("train", "test"))
    examples, scores = directory / "examples", directory / "scores"

    def evaluate_options(rows, row_count, is_scored, options):
        run_workspace(examples, "-p", scores, *options)
        labels, predicted = rows["label"][-row_count:] == "1", np.loadtxt(scores)[is_scored]
        predicted = predicted[-row_count:]
        return {"auc": roc_auc_score(labels, predicted), "log_loss": log_loss(labels, predicted)}

    is_scored, count = write_examples(train, examples, True), int(_VALIDATION_FRACTION * len(train))
    options = min(
        (
            ("--adaptive", "--invariant", "-l", rate, *pairs)
            for rate, pairs in product(_LEARNING_RATES, _INTERACTIONS)
        ),
        key=lambda each: evaluate_options(train, count, is_scored, each)["log_loss"],
    )
    rows = pd.concat([train, test])
    metrics = evaluate_options(rows, len(test), write_examples(rows, examples, True), options)
    write_examples(test, examples, False)
    rate = len(test) / min(run_workspace(examples, *options) for _ in range(3))
    print(json.dumps(metrics | {"rate": rate, "options": options}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
