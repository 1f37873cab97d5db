from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from clickodds_cli.options import (
    DateOrderOption,
    DecimalOption,
    EncodingOption,
    LogsArgument,
    ModelArgument,
    ModelNameOption,
    build_parse_options,
)
from clickodds_cli.startup import suspend_garbage_collection


def run_load_history(
    model: ModelArgument,
    data: LogsArgument,
    redis: Annotated[str | None, Option(metavar="URL", help="The service's Redis URL.")] = None,
    state_dir: Annotated[Path | None, Option(help="The service's state directory.")] = None,
    name: ModelNameOption = None,
    accept_loss: Annotated[
        bool,
        Option("--accept-loss", help="Afterwards, serve users whose history Redis lost as new."),
    ] = False,
    encoding: EncodingOption = "utf-8",
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
) -> None:
    """Load a log's events into the user history store. The service may be running."""
    with suspend_garbage_collection():
        from clickodds.artifacts.bundle import Bundle
        from clickodds.history.events import EventReader
        from clickodds_service.history.bulk_load import load_history_events
        from clickodds_service.history.factory import get_integrity_monitor
        from clickodds_service.history.redis_integrity import INTACT
        from clickodds_service.history.store import group_events_by_user, validate_event_sizes
        from clickodds_service.repository.factory import parse_model_directories
        from clickodds_service.settings import load_settings
        from clickodds_training.data.history_events import read_event_batches, serialize_events
        from clickodds_training.evaluation.passthrough import select_passthrough_columns
        from clickodds_training.evaluation.scoring import open_log_for_model

    bundle = Bundle.open(model)
    reader = EventReader(bundle.manifest.inputs, bundle.load_lookup_tables())
    parse_options = build_parse_options(encoding, decimal, date_order)
    log = open_log_for_model(bundle.manifest, data, parse_options)
    overrides = {
        "models": [f"{name}={model}" if name else str(model)],
        "redis": redis,
        "state_dir": state_dir,
    }
    settings = load_settings({key: value for key, value in overrides.items() if value})
    (name,) = parse_model_directories(settings.models)

    def iterate_event_groups() -> Iterator[Any]:
        for batch, events in read_event_batches(log, reader, select_passthrough_columns(log, None)):
            with batch.add_error_location():
                validate_event_sizes(json_bodies := serialize_events(batch))
                yield group_events_by_user(events, json_bodies)

    event_count = load_history_events(name, settings, iterate_event_groups())
    typer.echo(f"Stored {event_count:,} new events for model {name}")
    if monitor := get_integrity_monitor(name, settings):
        if accept_loss:
            monitor.accept_loss()
        elif monitor.status != INTACT:
            typer.echo(
                "Redis lost histories earlier. Requests for users that may be affected get 503 "
                "until you pass --accept-loss."
            )
