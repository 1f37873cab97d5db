"""Describing a model directory and its versions, for `clickodds inspect`."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal as format_size
from rich.text import Text

from clickodds.artifacts.bundle import Bundle, read_manifest
from clickodds.artifacts.versions import is_bundle, list_versions
from clickodds.errors import BundleError
from clickodds_training.reporting.column_tables import build_column_tables, create_table
from clickodds_training.reporting.metric_tables import (
    TARGET_HEADING,
    build_group_table,
    build_metric_table,
    format_metric,
)


def _summarize_versions(model_path: Path) -> list[dict[str, Any]]:
    """Oldest first. A corrupt version is listed with its error, and does not affect the others."""
    if is_bundle(model_path):
        bundle_paths = [model_path]
    else:
        bundle_paths = [model_path / name for name in list_versions(model_path)]
    versions: list[dict[str, Any]] = []
    for path in bundle_paths:
        try:
            manifest = read_manifest(path)
        except BundleError as error:
            versions.append({"version": path.name, "damage": str(error)})
        else:
            summary = manifest.model_dump(include={"version", "created", "model", "metrics"})
            versions.append(
                summary | {"bytes": sum(file.size for file in manifest.stored_files.values())}
            )
    return versions


def describe_model(model_path: Path) -> dict[str, Any]:
    """Verify the version that `model_path` selects; return its manifest and all versions."""
    manifest = Bundle.open(model_path).manifest
    return manifest.model_dump(mode="json") | {"versions": _summarize_versions(model_path)}


def print_model(model_path: Path) -> None:
    console = Console()
    table = create_table("Version", "Model", "Size", "AUC", "Log loss", numeric_columns=range(2, 5))
    for version in (versions := _summarize_versions(model_path)):
        metrics = (format_metric(version.get("metrics", {}), name) for name in ("auc", "log_loss"))
        model_name, size = version.get("model", "corrupt"), format_size(version.get("bytes", 0))
        table.add_row(version["version"], Text(model_name), size, *metrics)
    if versions:
        console.print(table)
    manifest = Bundle.open(model_path).manifest
    file_sizes = (f"{name} {format_size(file.size)}" for name, file in manifest.files.items())
    lines = [
        f"\nVersion {manifest.version} predicts {manifest.label!r}, "
        f"whose base rate is {manifest.base_rate:.4g}.",
        f"Embedding table: {manifest.table.rows:,} rows of dimension {manifest.table.width}.",
        f"Files: {', '.join(file_sizes)}",
    ]
    if manifest.targets:
        rates = (f"{target.label} ({target.base_rate:.4g})" for target in manifest.targets)
        kind = "Funnel stages" if manifest.funnel else "Targets"
        lines.append(f"{kind}, with their base rates: {', '.join(rates)}")
    if (rate := manifest.calibration.negative_rate) < 1:
        lines.append(f"It was trained on {rate:g} of the non-clicks; its scores correct for that.")
    console.print(Text("\n".join(lines) + "\n"))
    console.print(build_column_tables(manifest.inputs, manifest.shares, manifest.reading.reasons))
    console.print("", build_metric_table(manifest.metrics, "On the validation rows"))
    if metrics_by_label := {target.label: target.metrics for target in manifest.targets}:
        console.print("", build_group_table(TARGET_HEADING, metrics_by_label))
