"""Terminal tables of evaluation metrics."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from clickodds_training.reporting.column_tables import create_table

TARGET_HEADING = "Target"


class _MetricFormat(NamedTuple):
    title: str
    short_title: str
    """The column heading in a per-group table, which omits the metric if this is empty."""
    format_spec: str


_METRIC_FORMATS = {
    "rows": _MetricFormat("Rows", "Rows", ",.0f"),
    "clicks": _MetricFormat("Clicks", "Clicks", ",.0f"),
    "auc": _MetricFormat("AUC", "AUC", ".4f"),
    "log_loss": _MetricFormat("Log loss", "Log loss", "#.4g"),
    "normalised_entropy": _MetricFormat("Normalized entropy", "Entropy", ".4f"),
    "predicted_rate": _MetricFormat("Predicted click rate", "", "#.4g"),
    "observed_rate": _MetricFormat("Observed click rate", "", "#.4g"),
    "predicted_over_observed": _MetricFormat("Predicted over observed", "Pred/obs", ".3f"),
    "calibration_error": _MetricFormat("Calibration error", "Cal. error", "#.3g"),
}


def format_metric(metrics: Mapping[str, Any], name: str) -> str:
    value = metrics.get(name)
    return "-" if value is None else format(value, _METRIC_FORMATS[name].format_spec)


def build_metric_table(metrics: Mapping[str, Any], heading: str) -> Table:
    table = create_table(heading, "", "", numeric_columns=range(1, 2))
    for name, metric_format in _METRIC_FORMATS.items():
        interval = ""
        if name == "auc" and metrics.get("auc_low") is not None:
            interval = f"95%: {metrics['auc_low']:.4f} to {metrics['auc_high']:.4f}"
        table.add_row(metric_format.title, format_metric(metrics, name), interval)
    return table


def build_group_table(heading: str, groups: Mapping[str, Mapping[str, Any]]) -> Table:
    """Build a table with one row of metrics for each group or target."""
    titles = {name: each.short_title for name, each in _METRIC_FORMATS.items() if each.short_title}
    if heading == TARGET_HEADING:
        titles["clicks"] = "Positives"
    table = create_table(heading, *titles.values(), numeric_columns=range(1, 1 + len(titles)))
    table.padding = 0
    for group, metrics in groups.items():
        table.add_row(Text(group), *(format_metric(metrics, name) for name in titles))
    return table


def print_evaluation_report(report: Mapping[str, Any], console: Console | None = None) -> None:
    """`report` is the result of `evaluate_model`."""
    console, rate = console or Console(), report["negative_rate"]
    is_logged = report["probabilities"] == "logged"
    title = "Logged probabilities" if is_logged else f"Version {report['version']}"
    console.print(build_metric_table(report, title))
    fraction = "all of its non-clicks"
    if rate < 1:
        fraction = f"{rate:g} of its non-clicks, so each counts {1 / rate:,.4g} times"
    lines = [f"\nThe log is assumed to contain {fraction} ({report['negative_rate_basis']})."]
    if is_logged:
        lines.append(f"To measure version {report['version']} on these rows, specify --rescore.")
    if report["weight"]:
        lines.append(f"Rows are weighted by {report['weight']!r}.")
    for label, fraction in report.get("pending_fraction", {}).items():
        lines.append(
            f"As of {report['as_of']}, {fraction:.1%} of the positives of {label!r} are still to "
            "come. The metrics are corrected for that."
        )
    if report["auc"] is None:
        lines.append("The log has one class only, so the AUC is undefined.")
    console.print(Text("\n".join(lines)))
    if targets := report.get("targets"):
        console.print("", build_group_table(TARGET_HEADING, targets))
    for label, target_report in (targets or {"": report}).items():
        if "groups" in target_report:
            heading = f"{label} by {report['by']}" if label else report["by"]
            console.print("", build_group_table(heading, target_report["groups"]))
