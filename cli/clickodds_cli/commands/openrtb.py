import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from clickodds_cli.options import JsonOption, ModelArgument
from clickodds_cli.startup import suspend_garbage_collection


def run_openrtb(
    model: ModelArgument,
    requests: Annotated[
        list[Path],
        Argument(help="Files or directories of bid requests, one per file or one per line."),
    ],
    as_json: JsonOption = False,
) -> None:
    """Report a model's field and vocabulary coverage on sample OpenRTB bid requests."""
    with suspend_garbage_collection():
        from clickodds import Predictor
        from clickodds_training.evaluation.request_coverage import compute_coverage
        from clickodds_training.reporting.coverage_table import print_coverage

    report = compute_coverage(Predictor.load(model), requests)
    if as_json:
        typer.echo(json.dumps(report))
    else:
        print_coverage(report)
