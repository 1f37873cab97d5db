import json
from typing import Annotated

import typer
from typer import Option

from clickodds_cli.options import (
    AsOfOption,
    DateOrderOption,
    DecimalOption,
    EncodingOption,
    HistoryOption,
    JsonOption,
    LabelTimeOption,
    LabelWindowOption,
    LogsArgument,
    ModelArgument,
    build_parse_options,
    validate_options,
)
from clickodds_cli.startup import suspend_garbage_collection


def run_evaluate(
    model: ModelArgument,
    data: LogsArgument,
    history: HistoryOption = None,
    as_json: JsonOption = False,
    by: Annotated[str | None, Option(help="Also report metrics grouped by this column.")] = None,
    negative_rate: Annotated[
        float | None, Option(help="The negative sampling rate of DATA; 1 if not downsampled.")
    ] = None,
    label: Annotated[
        str | None, Option(help="The label column of each target. Default: as in training.")
    ] = None,
    weight: Annotated[
        str | None, Option(help="The sample weight column. Default: as in training.")
    ] = None,
    label_time: LabelTimeOption = None,
    label_window: LabelWindowOption = None,
    as_of: AsOfOption = None,
    rescore: Annotated[
        bool, Option("--rescore", help="Score the rows even if DATA has logged probabilities.")
    ] = False,
    encoding: EncodingOption = "utf-8",
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
) -> None:
    """Compute AUC, log loss and calibration metrics on a labeled log."""
    with suspend_garbage_collection():
        from clickodds import Predictor
        from clickodds_training.evaluation.evaluator import EvaluationOptions, evaluate_model
        from clickodds_training.evaluation.scoring import open_log_for_model
        from clickodds_training.evaluation.targets import resolve_label_columns
        from clickodds_training.reporting.metric_tables import print_evaluation_report

    parse_options = build_parse_options(encoding, decimal, date_order)
    options = validate_options(
        EvaluationOptions,
        label=label,
        weight=weight,
        negative_rate=negative_rate,
        by=by,
        rescore=rescore,
        label_time=label_time or {},
        label_window=label_window,
        as_of=as_of,
    )
    predictor = Predictor.load(model)
    label_column = resolve_label_columns(predictor.manifest, label)[predictor.manifest.label]
    parse_options = parse_options.model_copy(update={"label": label_column})
    log = open_log_for_model(predictor.manifest, data, parse_options, history or None)
    report = evaluate_model(predictor, log, options)
    if as_json:
        typer.echo(json.dumps(report))
    else:
        print_evaluation_report(report)
