"""Terminal tables of the inferred schema: each column's type, or why it is excluded."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from clickodds.artifacts.manifest import FieldStatistics
from clickodds.schema.fields import Cross, Field, Schema

if TYPE_CHECKING:
    from clickodds_training.data.dataset import Dataset

_DERIVATION_LABELS = {"system_browser": "system, browser"}


def create_table(*headings: str, numeric_columns: range = range(0)) -> Table:
    """Create a table in the style that all commands use. `numeric_columns` are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        justify = "right" if index in numeric_columns else "left"
        table.add_column(Text(heading), justify=justify, overflow="fold")  # type: ignore[arg-type]
    return table


def describe_field(field: Field) -> str:
    if field.derive:
        return _DERIVATION_LABELS.get(field.derive, field.derive)
    if field.kind == "number":
        return f"number, {len(field.edges) + 1} buckets" if field.edges else "number, 1 bucket"
    if field.kind == "vector":
        return f"vector of {field.dimension}"
    if field.kind == "category":
        return "position" if field.positions else "category"
    unit = "item" if field.kind == "list" else "word"
    return f"{field.kind}, {field.slots} {unit}{'s' * (field.slots > 1)}"


def describe_cross(cross: Cross) -> str:
    return " x ".join(cross) if len(cross) > 1 else f"{cross[0]} (exact values)"


def build_column_tables(
    schema: Schema, field_statistics: Mapping[str, FieldStatistics], reasons: Mapping[str, str]
) -> Group:
    """Excluded columns get a table of their own, so that a long reason fits on one line."""
    headings = ("Column", "Type", "Unseen", "Missing", "Reason")
    included = create_table(*headings, numeric_columns=range(2, 4))
    for field in schema.fields:
        statistics = field_statistics.get(field.name)
        rates = (
            (f"{statistics.unseen:.0%}", f"{statistics.missing:.0%}") if statistics else ("", "")
        )
        reason = reasons.get(field.name, "")
        included.add_row(Text(field.column), describe_field(field), *rates, reason)
    excluded = create_table("Excluded", "Reason")
    for column, reason in schema.left_out.items():
        excluded.add_row(Text(column), Text(reason))
    crosses = create_table("Crosses")
    for cross in schema.crosses:
        crosses.add_row(Text(describe_cross(cross)))
    return Group(included, "", excluded, *(("", crosses) if schema.crosses else ()))


def print_dataset_summary(dataset: "Dataset", console: Console | None = None) -> None:
    """Print the schema, the split sizes and any preprocessing warnings."""
    console, summary = console or Console(), dataset.preprocessing
    console.print(build_column_tables(dataset.schema, dataset.field_statistics, summary.reasons))
    rows, clicks = summary.rows, summary.clicks
    split = f"the latest by {summary.time!r}" if dataset.split_by_time else "chosen at random"
    lines = [
        f"\nFormat: {', '.join(summary.layouts)}. "
        f"The embedding table has {len(dataset.id_counts):,} rows.",
        f"Training on {rows['train']:,} rows ({clicks['train']:,} clicks); "
        f"validating on {rows['validation']:,} ({clicks['validation']:,} clicks), {split}.",
        *summary.notes,
    ]
    console.print(Text("\n".join(lines)))
