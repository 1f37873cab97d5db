"""Printing the coverage of a model's OpenRTB mapping."""

from typing import Any

from rich.console import Console
from rich.text import Text

from clickodds.schema.openrtb.mapping import TIME_PATHS
from clickodds_training.reporting.column_tables import create_table


def print_coverage(report: dict[str, Any]) -> None:
    """`report` is the result of `compute_coverage`."""
    headings = ("field", "source", "filled", "known", "unseen example")
    table, fields = create_table(*headings, numeric_columns=range(2, 4)), report["fields"]
    for field in fields:
        paths, filled = field["paths"], field["filled"]
        cells = [f"{filled:,}", f"{field['known']:,}", (field["unseen_example"] or "")[:16]]
        if not filled and set(paths) & set(TIME_PATHS):
            cells = ["when live", "", ""]
        cells = [field["field"], " or ".join(paths) or "candidates only", *cells]
        printable = ("".join(filter(str.isprintable, cell)) for cell in cells)
        table.add_row(*map(Text, printable), style="" if paths else "dim")
    filled, known = (sum(field[key] for field in fields) for key in ("filled", "known"))
    filled_field_count = sum(field["filled"] > 0 for field in fields)
    summary = (
        f"{report['impressions']:,} impressions fill {filled_field_count} of the {len(fields)} "
        f"fields of version {report['version']}. "
        f"{known:,} of their {filled:,} values are in the vocabulary."
    )
    Console().print(table, Text(f"\n{summary}"))
