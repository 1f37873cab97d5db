from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from clickodds_cli.options import ModelArgument
from clickodds_cli.startup import suspend_garbage_collection


def run_refresh(
    model: ModelArgument,
    lookup: Annotated[
        list[str],
        Option(
            help="The new table for a key column or the item id. Repeatable.", metavar="COLUMN=FILE"
        ),
    ],
    out: Annotated[
        Path | None, Option(help="The model directory to add the version to. Default: MODEL's.")
    ] = None,
    allow_new_keys: Annotated[
        bool, Option("--allow-new-keys", help="Accept a table with almost none of the old keys.")
    ] = False,
) -> None:
    """Write a new version with the same weights and new lookup tables."""
    with suspend_garbage_collection():
        from clickodds_training.config.lookups import parse_lookups
        from clickodds_training.pipelines.refresh import refresh_lookups

    bundle = refresh_lookups(model, parse_lookups(lookup), out, allow_new_keys=allow_new_keys)
    typer.echo(f"Wrote {bundle.path}")
