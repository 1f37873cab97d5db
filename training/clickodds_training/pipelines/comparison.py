"""Training several models on one split, and evaluating their exported bundles on a test log."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.console import Console
from rich.table import Table

from clickodds.errors import InputError
from clickodds.inference.predictor import Predictor
from clickodds_training.config.paper_preset import PAPER_PRESET
from clickodds_training.config.settings import Settings
from clickodds_training.data.dataset import Dataset
from clickodds_training.evaluation.evaluator import EvaluationOptions, Evaluator, LabeledPredictions
from clickodds_training.evaluation.negative_rate import resolve_negative_rate
from clickodds_training.evaluation.scoring import open_log_for_model
from clickodds_training.export.bundle_writer import write_bundle
from clickodds_training.io.log_reader import LogInput, open_log
from clickodds_training.pipelines.training import validate_settings
from clickodds_training.preprocessing.planning.feature_plan import resolve_labels
from clickodds_training.preprocessing.prepare import prepare_dataset
from clickodds_training.progress import ProgressReporter
from clickodds_training.reporting.ablation import ABLATION_MODELS, compute_ablation_metrics
from clickodds_training.reporting.column_tables import create_table, print_dataset_summary
from clickodds_training.reporting.html_report import HtmlReport, warn_about_leakage
from clickodds_training.reporting.leakage import find_leakage
from clickodds_training.reporting.metric_tables import format_metric
from clickodds_training.reporting.model_summary import ModelSummary
from clickodds_training.trainer.context import TrainerContext
from clickodds_training.tuning.trained_model import TrainedModel, train_model

ModelConfigs = Mapping[str, Settings]
"""Settings by display name. They differ in hyperparameters, not in how the log is read."""


@dataclass(frozen=True)
class ModelTestResult:
    name: str
    trained: TrainedModel
    predictions: LabeledPredictions
    training_seconds: float
    """Includes the hyperparameter search."""


def build_model_configs(models: Sequence[str], **options: Any) -> ModelConfigs:
    """Apply `options` to each model. Logistic regression is always included as the baseline."""
    if not models and (settings := Settings.load(**options)).user:
        models = tuple(ABLATION_MODELS)
        if "statistics" not in settings.model_fields_set:  # They would mask each step's gain.
            options["statistics"] = False
    models = models or tuple(PAPER_PRESET)
    configs = {}
    for model in ("lr", *models):
        settings = Settings.load(**options, model=model)
        # The primary target is compared, so the other labels must not add a member to a baseline.
        primary_options = options | {"label": settings.labels[0], "model": model}
        statistics = Settings.load(**primary_options).statistics
        configs[model] = settings.model_copy(update={"statistics": statistics})
    for settings in configs.values():
        validate_settings(settings)
        if settings.warm_start:
            raise InputError("a comparison trains each model from scratch; remove warm_start")
    return configs


def train_and_test_models(
    dataset: Dataset,
    test_data: LogInput,
    configs: ModelConfigs,
    options: EvaluationOptions,
    progress: ProgressReporter,
) -> Iterator[ModelTestResult]:
    for name, settings in configs.items():
        start_time = time.perf_counter()
        trained = train_model(dataset, settings, TrainerContext.from_settings(settings, progress))
        training_seconds = time.perf_counter() - start_time
        with progress.show_bar(f"{name}: testing", None), TemporaryDirectory() as directory:
            predictor = Predictor(write_bundle(trained, Path(directory)))
            log = open_log_for_model(predictor.manifest, test_data, settings, history=dataset.log)
            predictions = Evaluator(predictor, log, options).collect_predictions()
        yield ModelTestResult(name, trained, predictions, training_seconds)


def compare_models(
    data: LogInput,
    test_data: LogInput,
    configs: ModelConfigs,
    options: EvaluationOptions | None = None,
) -> HtmlReport:
    settings, options = next(iter(configs.values())), options or EvaluationOptions()
    console = Console(stderr=True, quiet=settings.quiet)
    progress = ProgressReporter(console)
    log, test_log = open_log(data, settings), open_log(test_data, settings)
    test_log.require_column(
        resolve_labels(log, settings)[0], "the label; name another with --label"
    )
    if overlap := set(map(Path.resolve, log.files)) & set(map(Path.resolve, test_log.files)):
        progress.print_message(
            f"Warning: {min(overlap)} is used both for training and for testing."
        )
    with progress.show_bar("reading", None):
        uses_counts = any(config.statistics for config in configs.values())
        dataset = prepare_dataset(data, settings.model_copy(update={"statistics": uses_counts}))
    # An unknown sampling rate must fail before training.
    resolve_negative_rate(
        options.negative_rate, dataset.preprocessing, test_log, "--test-negative-rate"
    )
    print_dataset_summary(dataset, console)
    findings = find_leakage(dataset, log)
    warn_about_leakage(findings, progress)
    summaries, predictions_by_model = [], {}
    for result in train_and_test_models(dataset, test_data, configs, options, progress):
        predictions_by_model[result.name] = predictions = result.predictions
        arrays = predictions.labels, predictions.probabilities, predictions.weights
        summaries.append(
            ModelSummary.from_trained_model(
                result.name,
                result.trained,
                arrays,
                predictions.log_weights,
                seconds=result.training_seconds,
            )
        )
    ablation_metrics = compute_ablation_metrics(predictions_by_model)
    for summary in summaries:
        summary.metrics.update(ablation_metrics.get(summary.name, {}))
    return HtmlReport(f"{len(summaries)} models compared", "test", dataset, summaries, findings)


def build_comparison_table(summaries: Sequence[ModelSummary]) -> Table:
    """The row with the lowest log loss is bold."""
    headings = ("AUC", "±", "Log loss", "Entropy", "Pred/obs", "Mult./row", "Seconds")
    table = create_table("Model", *headings, numeric_columns=range(1, 1 + len(headings)))
    table.padding = 0
    metric_names = ("log_loss", "normalised_entropy", "predicted_over_observed")
    best_loss = min(summary.metrics["log_loss"] for summary in summaries)
    for summary in summaries:
        metrics = summary.metrics
        margin = f"{(metrics['auc_high'] - metrics['auc_low']) / 2:.3f}" if "auc" in metrics else ""
        table.add_row(
            summary.name,
            format_metric(metrics, "auc"),
            margin,
            *(format_metric(metrics, name) for name in metric_names),
            f"{metrics['multiplications']:,}",
            f"{metrics['seconds']:.1f}",
            style="bold" if metrics["log_loss"] == best_loss else None,
        )
    return table
