"""The HTML report that `train` writes next to a new version."""

import sys
from pathlib import Path

from clickodds.artifacts.bundle import Bundle
from clickodds_training.config.settings import Settings
from clickodds_training.io.log_reader import LogInput, open_log
from clickodds_training.progress import ProgressReporter
from clickodds_training.tuning.trained_model import TrainedModel, train_model

# Logistic regression has few hyperparameters, and the report must not delay the run.
_BASELINE_SEARCH_BUDGET = 0.25


def write_training_report(
    bundle: Bundle,
    trained: TrainedModel,
    data: LogInput,
    settings: Settings,
    progress: ProgressReporter,
) -> Path | None:
    """Return the report's path. On failure, print the error and return None: the model is saved."""
    path = bundle.path.with_suffix(".html")
    try:
        # Imported lazily, since importing matplotlib is slow and can fail.
        from clickodds_training.reporting.html_report import HtmlReport, warn_about_leakage
        from clickodds_training.reporting.leakage import find_leakage
        from clickodds_training.reporting.model_summary import ModelSummary

        findings = find_leakage(trained.dataset, open_log(data, settings))
        warn_about_leakage(findings, progress)
        models = [trained]
        if trained.model_name != "lr":
            models.append(_train_baseline(trained, settings))
        summaries = [
            ModelSummary.from_trained_model(
                model.model_name,
                model,
                model.validation_predictions,
                model.data.validation_targets[1],
            )
            for model in models
        ]
        title = f"{trained.model_name}, version {bundle.manifest.version}"
        HtmlReport(
            title, "validation", trained.dataset, summaries, findings, bundle.manifest.targets
        ).write(path)
    except Exception as error:
        print(f"The model was saved, but writing its report failed: {error!r}", file=sys.stderr)
        return None
    return path


def _train_baseline(trained: TrainedModel, settings: Settings) -> TrainedModel:
    search_budget = _BASELINE_SEARCH_BUDGET * min(settings.effort, 1)
    baseline_settings = Settings(model="lr", effort=search_budget, refit=False, seed=settings.seed)
    return train_model(trained.dataset, baseline_settings)
