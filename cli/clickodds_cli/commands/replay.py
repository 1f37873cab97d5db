import json
from typing import Annotated

import typer
from typer import Option

from clickodds_cli.options import (
    DateOrderOption,
    DecimalOption,
    EncodingOption,
    JsonOption,
    LogsArgument,
    ModelArgument,
    build_parse_options,
    validate_options,
)
from clickodds_cli.startup import suspend_garbage_collection


def run_replay(
    model: ModelArgument,
    data: LogsArgument,
    url: Annotated[str, Option(help="The base URL of the service.")] = "http://127.0.0.1:8000",
    name: Annotated[str | None, Option(help="The model name, if the service has several.")] = None,
    rows: Annotated[int, Option(help="The maximum number of rows to send.")] = 10_000,
    seconds: Annotated[float, Option(help="The maximum duration in seconds.")] = 60,
    batch: Annotated[int, Option(help="Rows per request. Bid requests are not batched.")] = 1,
    connections: Annotated[int, Option(help="The number of concurrent requests.")] = 1,
    rate: Annotated[float | None, Option(help="The maximum requests per second.")] = None,
    tolerance: Annotated[
        float, Option(help="The maximum allowed difference from the offline score.")
    ] = 1e-5,
    as_json: JsonOption = False,
    encoding: EncodingOption = "utf-8",
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
) -> None:
    """Replay a log against a service, and report latency and differences from offline scores."""
    with suspend_garbage_collection():
        from clickodds import Client
        from clickodds_training.evaluation.load_generator import ReplayOptions
        from clickodds_training.evaluation.replay import format_replay_report, replay_log

    parse_options = build_parse_options(encoding, decimal, date_order)
    options = validate_options(
        ReplayOptions,
        rows=rows,
        seconds=seconds,
        batch=batch,
        connections=connections,
        rate=rate,
        tolerance=tolerance,
    )
    with Client(url, model=name) as client:
        report = replay_log(client, model, data, options, parse_options)
    typer.echo(json.dumps(report) if as_json else format_replay_report(report))
    if report["failed"] or report["differing"] or not report["rows"]:
        raise typer.Exit(1)
