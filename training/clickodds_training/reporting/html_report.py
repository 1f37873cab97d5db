"""Rendering a self-contained HTML report on one or more models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from clickodds.artifacts.manifest import Target
from clickodds_training.data.dataset import Dataset
from clickodds_training.io.output import open_output_file
from clickodds_training.progress import ProgressReporter
from clickodds_training.reporting.charts import assign_colors, render_charts
from clickodds_training.reporting.column_tables import describe_cross, describe_field
from clickodds_training.reporting.leakage import LeakageFinding
from clickodds_training.reporting.metric_tables import format_metric
from clickodds_training.reporting.model_summary import ModelSummary

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class HtmlReport:
    title: str
    split_name: str
    """The rows that the metrics were computed on: "validation" or "test"."""
    dataset: Dataset
    summaries: Sequence[ModelSummary]
    findings: Sequence[LeakageFinding]
    targets: Sequence[Target] = ()
    """With several targets: each one's validation metrics. The charts show the primary target."""

    def write(self, path: Path) -> None:
        fields, summaries = self.dataset.schema.fields, self.summaries
        importance = {
            field.name: max(summary.importance[field.name] for summary in summaries)
            for field in fields
        }
        html = _TEMPLATES.get_template("report.html").render(
            **vars(self),
            charts=render_charts(summaries),
            colored_summaries=list(zip(summaries, assign_colors(summaries), strict=True)),
            fields=sorted(fields, key=lambda field: -importance[field.name]),
            max_importance=max(*importance.values(), 1e-9),
            describe_field=describe_field,
            describe_cross=describe_cross,
            format_metric=format_metric,
        )
        with open_output_file(path) as file:
            file.write(html.encode(errors="replace"))


def warn_about_leakage(findings: Sequence[LeakageFinding], progress: ProgressReporter) -> None:
    """Print the first severe finding of each column."""
    by_column = {finding.column: finding for finding in reversed(findings) if finding.is_severe}
    for finding in by_column.values():
        progress.print_message(
            f"Warning: column {finding.column!r} may leak the label: {finding.evidence}. "
            "If it is not available at prediction time, exclude it with --ignore."
        )
