import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from clickodds.errors import InputError
from clickodds_cli.options import NAME_LIST_METAVAR, JsonOption
from clickodds_cli.training_options import add_training_options


@add_training_options("preset", "user", "item", "feedback", "items")
def run_paper_table(
    data: Annotated[
        list[Path], Argument(help="The output directory of make-ipinyou-data, or a training log.")
    ],
    test: Annotated[
        list[Path] | None, Option(help="The test log, if DATA is a training log.")
    ] = None,
    advertisers: Annotated[
        str,
        Option(
            help="The advertiser ids. Default: the paper's five, and 'all'.",
            metavar=NAME_LIST_METAVAR,
        ),
    ] = "",
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Reproduce Table 1 of the FNN and SNN paper on your copy of the iPinYou dataset."""
    from rich.console import Console

    from clickodds_training.config.data_settings import parse_name_list
    from clickodds_training.config.paper_preset import PAPER_PRESET
    from clickodds_training.pipelines import paper_table
    from clickodds_training.pipelines.comparison import build_model_configs

    model_configs = build_model_configs(list(PAPER_PRESET), preset="paper", **options)
    if test:
        splits = paper_table.split_by_column(data, test, model_configs["lr"])
    elif len(data) == 1:
        splits = paper_table.split_by_directory(data[0], model_configs["lr"])
    else:
        raise InputError("pass one directory, or training logs together with --test")
    selected_splits = paper_table.select_splits(splits, parse_name_list(advertisers))
    aucs = paper_table.evaluate_splits(selected_splits, model_configs)
    if as_json:
        typer.echo(json.dumps(aucs))
    else:
        Console().print(paper_table.build_auc_table(aucs))
