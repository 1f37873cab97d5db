"""The terminal report and the chart of a backtest."""

from collections.abc import Mapping
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from clickodds.errors import InputError
from clickodds_training.io.output import open_output_file
from clickodds_training.reporting.metric_tables import TARGET_HEADING, build_group_table

_MODELS = {"frozen": "#6b7280", "updated": "#2563eb"}
_BARS = "▁▂▃▄▅▆▇█"


def _list_labeled_periods(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [period for period in report["periods"] if "log_loss" in period["frozen"]]


def print_backtest_report(report: Mapping[str, Any]) -> None:
    groups = {
        f"{label}, {name}": metrics[name]
        for label, metrics in report.get("targets", {report["label"]: report}).items()
        for name in _MODELS
    }
    lines = [
        f"\nVersion {report['version']}, updated after each of {report['intervals']:,} intervals; "
        f"{report['learned_values']:,} values were added."
    ]
    periods = _list_labeled_periods(report)
    if gains := [each["frozen"]["log_loss"] - each["updated"]["log_loss"] for each in periods]:
        low, high = min(gains), max(gains)
        levels = [round((len(_BARS) - 1) * (gain - low) / (high - low or 1)) for gain in gains]
        lines.append(f"Log loss decrease over time, from {low:.4f} (▁) to {high:.4f} (█):")
        lines.append("  " + "".join(_BARS[level] for level in levels))
    if skipped := report["skipped_intervals"]:
        lines.append(
            f"The guard skipped {len(skipped):,} of the intervals, first at "
            f"{skipped[0]['start']}: {skipped[0]['reason']}."
        )
    if count := report["rows_before_training_ended"]:
        lines.append(f"{count:,} rows precede the end of the training log, which may contain them.")
    if not report["gradient_steps"]:
        lines.append("The embeddings and the network were not updated.")
    Console().print(build_group_table(TARGET_HEADING, groups), Text("\n".join(lines)))


def validate_plot_path(path: Path) -> None:
    if path.suffix.lower() not in (".svg", ".png"):
        raise InputError(f"--plot {path}: the name must end in .svg or .png")
    if not find_spec("matplotlib"):
        raise InputError("--plot needs the train extra (matplotlib is missing)")


def write_backtest_plot(report: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    periods = _list_labeled_periods(report)
    times: Any = [datetime.fromisoformat(period["start"]) for period in periods]
    figure = Figure((8, 5), layout="constrained")
    for axes, (metric, title) in zip(
        figure.subplots(2, sharex=True), (("log_loss", "Log loss"), ("auc", "AUC")), strict=True
    ):
        for name, color in _MODELS.items():
            values = [period[name].get(metric, float("nan")) for period in periods]
            axes.plot(times, values, ".-", color=color, label=name)
        axes.set_ylabel(title)
        axes.legend()
    figure.autofmt_xdate()
    with open_output_file(path) as file:
        figure.savefig(file, format=path.suffix.lower()[1:])
