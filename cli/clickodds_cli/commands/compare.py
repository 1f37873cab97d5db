import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from clickodds.errors import InputError
from clickodds_cli.options import NAME_LIST_METAVAR, JsonOption, LogsArgument, validate_options
from clickodds_cli.training_options import add_training_options


@add_training_options()
def run_compare(
    data: LogsArgument,
    test: Annotated[list[Path], Option(help="The test log. Repeatable.")],
    models: Annotated[
        str,
        Option(
            help="The models to train; lr is always included. Default: the five models of the "
            "FNN paper, or the history ablation models with --user.",
            metavar=NAME_LIST_METAVAR,
        ),
    ] = "",
    out: Annotated[Path, Option(help="The path of the HTML report.")] = Path("compare.html"),
    test_negative_rate: Annotated[
        float | None, Option(help="The negative sampling rate of the test log.", metavar="RATE")
    ] = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Train several models on the same split, print their test metrics and write a report."""
    from rich.console import Console

    from clickodds_training.config.data_settings import parse_name_list
    from clickodds_training.evaluation.evaluator import EvaluationOptions
    from clickodds_training.pipelines import comparison
    from clickodds_training.reporting.ablation import ABLATION_MODELS, build_ablation_table

    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{out}: the report's name must end in .html")
    test_options = validate_options(EvaluationOptions, "test-", negative_rate=test_negative_rate)
    model_configs = comparison.build_model_configs(parse_name_list(models), **options)
    report = comparison.compare_models(data, test, model_configs, test_options)
    metrics = {summary.name: summary.metrics for summary in report.summaries}
    if as_json:
        typer.echo(json.dumps(metrics))
    else:
        Console().print(comparison.build_comparison_table(report.summaries))
        if len(metrics.keys() & ABLATION_MODELS) > 1:
            Console().print("", build_ablation_table(metrics))
    report.write(out)
    typer.echo(f"Wrote {out}", err=as_json)
