import json

import typer

from clickodds_cli.options import JsonOption, ModelArgument
from clickodds_cli.startup import suspend_garbage_collection


def run_inspect(model: ModelArgument, as_json: JsonOption = False) -> None:
    """List a model's versions, and show the fields, file sizes and metrics of one version."""
    with suspend_garbage_collection():
        from clickodds_training.reporting.inspection import describe_model, print_model

    if as_json:
        typer.echo(json.dumps(describe_model(model)))
    else:
        print_model(model)
