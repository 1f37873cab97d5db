"""Prints the results of the accuracy benchmark and compares them with its targets."""

from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from benchmarks.accuracy_tasks import PEERS, SYNTHETIC, TASKS
from benchmarks.target_checker import TargetChecker
from clickodds_training.evaluation.metrics import compute_clipped_log_losses

BOOTSTRAP_SAMPLE_COUNT, MIN_LARGE_SET_ROWS = 400, 90_000

Result = dict[str, Any]
"""`seconds`, with the test `probabilities` or, for synthetic data, the expected metrics."""


class Job(NamedTuple):
    data: str
    model: str
    seed: int


class ModelScores:
    """One model's test predictions, prepared for repeated evaluation with different row weights."""

    def __init__(self, labels: np.ndarray, results: list[Result]) -> None:
        runs = np.array([result["probabilities"] for result in results])
        self._labels = labels
        self._ranks = [np.unique(run, return_inverse=True)[1] for run in runs]
        self._losses = np.mean([compute_clipped_log_losses(labels, run) for run in runs], axis=0)
        self.auc, self.log_loss = self.compute_metrics(np.ones(len(labels)))
        self.calibration_ratio = runs.mean() / labels.mean()
        self.seconds = fmean(result["seconds"] for result in results)

    def compute_metrics(self, weights: np.ndarray) -> tuple[float, float]:
        """Return the AUC and the log loss, each averaged over the seeds."""
        aucs = []
        for ranks in self._ranks:
            positives = np.bincount(ranks, weights * self._labels)
            negatives = np.bincount(ranks, weights) - positives
            concordant = positives @ (negatives.cumsum() - negatives / 2)
            aucs.append(concordant / positives.sum() / negatives.sum())
        return fmean(aucs), float(np.average(self._losses, weights=weights))


def resample_metrics(scores: ModelScores, row_count: int) -> np.ndarray:
    """Return [2, sample_count]. Every model gets the same samples, so differences are paired."""
    rng = np.random.default_rng(0)
    samples = (rng.integers(row_count, size=row_count) for _ in range(BOOTSTRAP_SAMPLE_COUNT))
    weights = (np.bincount(sample, minlength=row_count) for sample in samples)
    return np.transpose([scores.compute_metrics(each) for each in weights])


def report_real_data(
    data: str, results: dict[str, list[Result]], checker: TargetChecker
) -> float | None:
    """Return the margin of `auto` over the best peer in AUC, if both have results."""
    task = TASKS[data]
    labels = task.read_rows("test")[task.label].cast(float).to_numpy()
    scores = {model: ModelScores(labels, runs) for model, runs in results.items()}
    catboost = scores.get("catboost")
    print(
        f"\n{data:<18}{'AUC':>8}{'Log loss':>10}{'Predicted/observed':>20}"
        f"{'CPU seconds':>13}{'/ CatBoost':>12}"
    )
    for model, each in scores.items():
        time_ratio = f"{each.seconds / catboost.seconds:12.2f}" if catboost else ""
        print(
            f"{model:<18}{each.auc:8.4f}{each.log_loss:#10.4g}{each.calibration_ratio:20.3f}{each.seconds:13.0f}{time_ratio}"
        )

    ours, peers = [name for name in scores if name not in PEERS], scores.keys() & PEERS.keys()
    if "default" in scores and len(task.read_rows("train")) >= MIN_LARGE_SET_ROWS:
        default = scores["default"]
        error = abs(default.calibration_ratio - 1)
        checker.check_target(f"{data}: default's calibration error", error, maximum=0.03)
        if catboost:
            ratio = default.seconds / catboost.seconds
            checker.check_target(f"{data}: default's time over CatBoost's", ratio, maximum=0.5)
    if not (ours and peers):
        return None
    auc_peer = max(peers, key=lambda name: scores[name].auc)
    loss_peer = min(peers, key=lambda name: scores[name].log_loss)
    samples = {
        name: resample_metrics(scores[name], len(labels)) for name in {*ours, auc_peer, loss_peer}
    }
    auc_leads = {model: scores[model].auc - scores[auc_peer].auc for model in ours}
    for model in ours:
        comparisons = (
            ("AUC", auc_peer, auc_leads[model], samples[model][0] - samples[auc_peer][0]),
            (
                "log loss",
                loss_peer,
                scores[loss_peer].log_loss - scores[model].log_loss,
                samples[loss_peer][1] - samples[model][1],
            ),
        )
        for metric, peer, lead, sampled_leads in comparisons:
            low, high = np.quantile(sampled_leads, (0.025, 0.975))
            name = f"{data}: {model}'s {metric} lead over {peer} (95% CI {low:+.4f} to {high:+.4f})"
            checker.check_target(name, lead, minimum=0)
    return auc_leads.get("auto")


def report_synthetic_data(results: dict[str, list[Result]], checker: TargetChecker) -> None:
    means = {
        model: {name: fmean(run[name] for run in runs) for name in runs[0]}
        for model, runs in results.items()
    }
    print(f"\n{SYNTHETIC:<18}{'AUC':>8}{'Log loss':>10}{'CPU seconds':>13}")
    for model, mean in means.items():
        print(f"{model:<18}{mean['auc']:8.4f}{mean['log_loss']:#10.4g}{mean['seconds']:13.0f}")
    for model, mean in means.items():
        name = f"{SYNTHETIC}: {model}'s"
        error = abs(mean["predicted_over_true"] - 1)
        checker.check_target(f"{name} calibration error", error, maximum=0.05)
        if model != "lr" and (baseline := means.get("lr")):
            checker.check_target(
                f"{name} AUC lead over lr", mean["auc"] - baseline["auc"], minimum=0
            )
            lead = baseline["log_loss"] - mean["log_loss"]
            checker.check_target(f"{name} log loss lead over lr", lead, minimum=0)


def print_report(results: dict[Job, Result]) -> TargetChecker:
    """Print the means over the seeds, and check each target for which the run has results."""
    results_by_data: dict[str, dict[str, list[Result]]] = {}
    for job, result in results.items():
        results_by_data.setdefault(job.data, {}).setdefault(job.model, []).append(result)
    checker, auto_leads = TargetChecker(), []
    for data, results_by_model in results_by_data.items():
        if data == SYNTHETIC:
            report_synthetic_data(results_by_model, checker)
        elif (lead := report_real_data(data, results_by_model, checker)) is not None:
            auto_leads.append(lead)
    print()
    if auto_leads:
        name = f"auto's mean AUC lead on {len(auto_leads)} sets"
        checker.check_target(name, fmean(auto_leads), minimum=0.005)
    return checker
