from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from clickodds_cli.startup import suspend_garbage_collection


def run_serve(
    models: Annotated[
        list[str] | None,
        Argument(help="Model directories, each as PATH or NAME=PATH.", metavar="[MODEL]..."),
    ] = None,
    redis: Annotated[
        str | None,
        Option(
            help="Serve the models published to this Redis. With MODEL, cache the embedding "
            "tables in it.",
            metavar="URL",
        ),
    ] = None,
    names: Annotated[
        list[str] | None,
        Option("--name", help="A published model to serve. Repeatable. Default: all."),
    ] = None,
    host: Annotated[str | None, Option(help="The bind address.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(help="The TCP port.", show_default="8000")] = None,
    workers: Annotated[
        int | None, Option(help="The number of worker processes.", show_default="one per core")
    ] = None,
    follow: Annotated[
        bool | None, Option("--follow", help="Automatically make each new version live.")
    ] = None,
    learn: Annotated[
        bool | None, Option("--learn", help="Also run a learner, which publishes delta versions.")
    ] = None,
    state_dir: Annotated[
        Path | None,
        Option(help="The directory for rollout state, if the model directory is read-only."),
    ] = None,
) -> None:
    """Run the HTTP prediction service. Settings are also read from CLICKODDS_* variables."""
    overrides = {name: value for name, value in locals().items() if value not in (None, [])}

    with suspend_garbage_collection():
        from clickodds_service.server import run_server
        from clickodds_service.settings import load_settings
        from clickodds_training.online.trainer_factory import create_trainer

    run_server(load_settings(overrides), typer.echo, create_trainer)
