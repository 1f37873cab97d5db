import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from clickodds_cli.options import (
    DateOrderOption,
    DecimalOption,
    EncodingOption,
    HistoryOption,
    JsonOption,
    LogsArgument,
    ModelArgument,
    build_parse_options,
    validate_options,
)
from clickodds_cli.startup import suspend_garbage_collection


def run_backtest(
    model: ModelArgument,
    data: LogsArgument,
    interval: Annotated[
        str, Option(help="The time between updates, such as 30s, 15m, 1h or 1d.")
    ] = "1h",
    out: Annotated[
        Path | None, Option(help="Write each row's updated probability, as score does.")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="Write a chart of both log losses: .svg or .png.")
    ] = None,
    as_json: JsonOption = False,
    time: Annotated[str | None, Option(help="The time column. Default: as in training.")] = None,
    label: Annotated[
        str | None, Option(help="The label column of each target. Default: as in training.")
    ] = None,
    weight: Annotated[
        str | None, Option(help="The sample weight column. Default: as in training.")
    ] = None,
    negative_rate: Annotated[
        float | None, Option(help="The negative sampling rate of DATA; 1 if not downsampled.")
    ] = None,
    history: HistoryOption = None,
    encoding: EncodingOption = "utf-8",
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
) -> None:
    """Measure online learning on a log: score each interval, then learn from it."""
    with suspend_garbage_collection():
        from clickodds import Predictor
        from clickodds_training.evaluation.evaluator import EvaluationOptions
        from clickodds_training.evaluation.scoring import (
            open_log_for_model,
            validate_output_path,
            write_probabilities,
        )
        from clickodds_training.evaluation.targets import resolve_label_columns
        from clickodds_training.online.backtest import Backtest, parse_interval
        from clickodds_training.reporting.backtest_report import (
            print_backtest_report,
            validate_plot_path,
            write_backtest_plot,
        )

    interval_seconds = parse_interval(interval)
    parse_options = build_parse_options(encoding, decimal, date_order)
    options = validate_options(
        EvaluationOptions, label=label, weight=weight, negative_rate=negative_rate
    )
    predictor = Predictor.load(model)
    label_column = resolve_label_columns(predictor.manifest, label)[predictor.manifest.label]
    parse_options = parse_options.model_copy(update={"label": label_column})
    log = open_log_for_model(predictor.manifest, data, parse_options, history or None)
    if out:
        validate_output_path(log, out)
    if plot:
        validate_plot_path(plot)
    result = Backtest(predictor, log, options, time).run_intervals(interval_seconds)
    if out:
        write_probabilities(predictor.manifest, log, out, result.probabilities)
    if plot:
        write_backtest_plot(result.report, plot)
    if as_json:
        typer.echo(json.dumps(result.report))
    else:
        print_backtest_report(result.report)
