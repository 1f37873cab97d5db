"""The report's SVG charts. Text from a log is never drawn here, only escaped in the HTML."""

import io
from base64 import b64encode
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from clickodds_training.reporting.model_summary import ModelSummary

_BASELINE_COLOR = "#6b7280"
_COLORS = (
    *("#2563eb", "#e08a1e", "#15803d", "#c62828", "#7c3aed"),
    *("#0891b2", "#db2777", "#854d0e", "#84a80b", "#171b24"),
)
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "clickodds",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "#eceef2",
    "lines.linewidth": 1.6,
}
_DIAGONAL_COLOR = "#c3c8d1"


def assign_colors(summaries: Sequence[ModelSummary]) -> list[str]:
    names = [summary.name for summary in summaries if summary.name != "lr"]
    return [
        _BASELINE_COLOR
        if summary.name == "lr"
        else _COLORS[names.index(summary.name) % len(_COLORS)]
        for summary in summaries
    ]


def render_charts(summaries: Sequence[ModelSummary]) -> dict[str, str]:
    """Render each chart as a data URL."""
    urls = {}
    for name, draw in (
        ("learning", _draw_learning_curves),
        ("roc", _draw_roc_curves),
        ("reliability", _draw_reliability_diagram),
    ):
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            figure = Figure((4.2, 3.6))
            draw(figure.add_axes((0.19, 0.14, 0.77, 0.83)), summaries)
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        urls[name] = f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
    return urls


def _draw_learning_curves(axes: Axes, summaries: Sequence[ModelSummary]) -> None:
    for summary, color in zip(summaries, assign_colors(summaries), strict=True):
        for member in summary.members:
            epochs, train_losses, validation_losses = zip(*member.learning_curve, strict=True)
            axes.plot(epochs, validation_losses, color=color)
            axes.plot(
                member.best_record.epoch, member.best_record.validation_loss, "o", color=color
            )
            if len(summaries) <= 2 and len(summary.members) == 1:
                axes.plot(epochs, train_losses, ":", color=color, linewidth=1)
    axes.set(xlabel="Epoch", ylabel="Log loss")


def _draw_roc_curves(axes: Axes, summaries: Sequence[ModelSummary]) -> None:
    axes.plot((0, 1), (0, 1), "--", color=_DIAGONAL_COLOR)
    for summary, color in zip(summaries, assign_colors(summaries), strict=True):
        if "auc" in summary.metrics:
            axes.plot(*summary.roc, color=color)
    axes.set(xlabel="False positive rate", ylabel="True positive rate", xlim=(0, 1), ylim=(0, 1.01))


def _draw_reliability_diagram(axes: Axes, summaries: Sequence[ModelSummary]) -> None:
    rates = [rate for summary in summaries for rate in summary.reliability[:2].flat if rate > 0]
    limits = (min(rates) / 1.4, max(rates) * 1.4)
    axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
    axes.plot(limits, limits, "--", color=_DIAGONAL_COLOR)
    for summary, color in zip(summaries, assign_colors(summaries), strict=True):
        predicted, observed, standard_error = summary.reliability
        error_bars = 2 * standard_error if len(summaries) <= 2 else None
        axes.errorbar(
            predicted, observed, error_bars, fmt="o-", color=color, ms=3.5, elinewidth=0.7
        )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if limits[1] < 200 * limits[0] else (1,)))
        axis.set_major_formatter(FuncFormatter(lambda rate, _: f"{100 * rate:g}%"))
        axis.set_minor_formatter(NullFormatter())
    axes.minorticks_off()
    axes.set(xlabel="Predicted click rate", ylabel="Observed click rate")
