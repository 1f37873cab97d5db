"""The training pipeline: from a log to a new version in a model directory."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.manifest import Target
from clickodds.artifacts.versions import is_bundle
from clickodds.errors import InputError
from clickodds.filesystem import create_staging_directory, validate_local_path
from clickodds_training.config.settings import Settings
from clickodds_training.data.dataset import Dataset
from clickodds_training.export.bundle_writer import write_bundle
from clickodds_training.models.registry import get_model_class
from clickodds_training.pipelines.fingerprint import compute_run_fingerprint
from clickodds_training.preprocessing.prepare import prepare_dataset
from clickodds_training.progress import ProgressReporter
from clickodds_training.reporting.column_tables import print_dataset_summary
from clickodds_training.reporting.training_report import write_training_report
from clickodds_training.trainer.checkpoints import CHECKPOINT_DIRECTORY_PREFIX, CheckpointManager
from clickodds_training.trainer.context import TrainerContext
from clickodds_training.trainer.distributed import open_distributed_context
from clickodds_training.trainer.warm_start import validate_warm_start
from clickodds_training.tuning.trained_model import TrainedModel, train_model


@dataclass(frozen=True)
class TrainingResult:
    """A newly written version. It is path-like, so `Predictor.load(result)` works."""

    bundle: Bundle
    trained: TrainedModel
    report: Path | None = None

    @property
    def path(self) -> Path:
        return self.bundle.path

    @property
    def version(self) -> str:
        return self.bundle.manifest.version

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics on the validation rows."""
        return self.bundle.manifest.metrics

    def format_summary(self) -> str:
        ensemble, name, metrics = self.trained.final_ensemble, self.trained.model_name, self.metrics
        formula = " + ".join(
            f"{weight:.2f} {member.hyperparameters.model}"
            for weight, member in zip(ensemble.member_weights, ensemble.members, strict=True)
        )
        if formula != f"1.00 {name}":
            name += f" = {formula}"
        auc = f"AUC {metrics['auc']:.4f}, " if "auc" in metrics else ""
        secondary_lines = "".join(map(_format_target, self.bundle.manifest.targets[1:]))
        return (
            f"Model: {name}; about {ensemble.count_multiplications():,} multiplications per row, "
            f"embedding dimension {self.bundle.manifest.table.width}\n"
            f"On {metrics['rows']:,.0f} validation rows with {metrics['clicks']:,.0f} clicks: "
            f"{auc}log loss {metrics['log_loss']:.5g}\n"
            f"{secondary_lines}Wrote {self.path}"
            + (f"\nReport: {self.report}" if self.report else "")
        )

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"TrainingResult(path={str(self.path)!r}, metrics={self.metrics})"


def _format_target(target: Target) -> str:
    if not (metrics := target.metrics):
        return f"Target {target.label!r}: no validation row has a label\n"
    auc = f"AUC {metrics['auc']:.4f}, " if "auc" in metrics else ""
    return (
        f"Target {target.label!r}, with {metrics['clicks']:,.0f} positives: "
        f"{auc}log loss {metrics['log_loss']:.5g}\n"
    )


def train(data: Any, out: str | os.PathLike[str], **options: Any) -> TrainingResult | None:
    """Train a model and write it as a new version.

    Args:
        data: One or more paths, or a pandas or Polars data frame.
        out: The model directory.
        **options: The fields of `Settings`, and `config`, the path of a TOML file that sets them.

    Returns:
        The new version. Under `torchrun`, only rank 0 writes it, and other ranks return None.
    """
    settings, model_directory = Settings.load(**options), Path(out)
    previous = Bundle.open(settings.warm_start) if settings.warm_start else None
    validate_settings(settings)
    if previous:
        validate_warm_start(previous, settings)
    _validate_model_directory(model_directory)
    with open_distributed_context(settings.device) as distributed:
        console = Console(stderr=True, quiet=settings.quiet or not distributed.is_rank_zero)
        progress = ProgressReporter(console)
        with progress.show_bar("reading", None):
            dataset = prepare_dataset(data, settings, previous)
        if len(dataset.labels) > 1 and not previous:
            validate_multi_target_model(settings)
        print_dataset_summary(dataset, console)
        _validate_vector_fields(dataset)
        fingerprint = compute_run_fingerprint(dataset, settings, previous)
        if distributed.all_reduce_any(fingerprint != distributed.broadcast_object(fingerprint)):
            raise InputError("every process needs the same data, settings and clickodds version")
        checkpoint_directory = model_directory / f"{CHECKPOINT_DIRECTORY_PREFIX}{fingerprint}"
        checkpoints = CheckpointManager(
            checkpoint_directory if distributed.is_rank_zero else None, settings.checkpoint_seconds
        )
        context = TrainerContext.from_settings(settings, progress, checkpoints, distributed)
        trained = train_model(dataset, settings, context, previous)
    if not distributed.is_rank_zero:
        return None
    trained = _warn_if_uninformative(trained, progress)
    with progress.show_bar("exporting", None):
        bundle = write_bundle(trained, model_directory)
    checkpoints.delete_checkpoints()
    report_path = None
    if settings.report and dataset.has_new_rows:
        with progress.show_bar("writing the report", None):
            report_path = write_training_report(bundle, trained, data, settings, progress)
    return TrainingResult(bundle, trained, report_path)


def _warn_if_uninformative(trained: TrainedModel, progress: ProgressReporter) -> TrainedModel:
    """Add a note, which the manifest and the report show, if the AUC may be due to chance."""
    if trained.metrics.get("auc_low", 0) > 0.5:
        return trained
    note = (
        "The validation rows do not show that this model ranks better than chance: "
        "the 95% confidence interval of its AUC includes 0.5 or lies below it."
    )
    progress.print_message(f"Warning: {note}")
    summary = trained.dataset.preprocessing
    summary = summary.model_copy(update={"notes": (*summary.notes, note)})
    return replace(trained, dataset=replace(trained.dataset, preprocessing=summary))


def validate_settings(settings: Settings) -> None:
    """Raise `InputError` for an unknown model or an unavailable device."""
    if settings.model != "auto":
        get_model_class(settings.model)
    device = torch.device(settings.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"torch finds no device {device}; it needs a GPU and its CUDA build")


def validate_multi_target_model(settings: Settings) -> None:
    """Raise `InputError` if no ensemble member would predict the secondary targets."""
    is_capable = settings.model != "auto" and get_model_class(settings.model).predicts_all_targets
    if not (settings.statistics or is_capable):
        raise InputError(
            f"the model {settings.model!r} predicts one target, so the other labels need the "
            "statistics network; set statistics = true, or give --label one column"
        )


def _validate_vector_fields(dataset: Dataset) -> None:
    vectors = [field.column for field in dataset.schema.fields if field.kind == "vector"]
    if vectors and dataset.statistics is None:
        raise InputError(
            f"the column {vectors[0]!r} is a vector, which only the statistics network reads; "
            "set statistics = true, or list it in --ignore"
        )


def _validate_model_directory(directory: Path) -> None:
    validate_local_path(directory)
    if is_bundle(directory):
        raise InputError(f"{directory} is a version, which is immutable; pass its model directory")
    if file := next((path for path in (directory, *directory.parents) if path.is_file()), None):
        raise InputError(f"{file} is a file; --out must be a model directory")
    if directory.exists():
        with create_staging_directory(directory):  # Detect a read-only directory before training.
            pass
