from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clickodds_cli.startup import suspend_garbage_collection


def run_learn(
    models: Annotated[
        list[str] | None,
        Argument(help="Model directories, as passed to serve.", metavar="[MODEL]..."),
    ] = None,
    redis: Annotated[
        str | None, Option(help="The Redis that the replicas use.", metavar="URL")
    ] = None,
    names: Annotated[
        list[str] | None,
        Option("--name", help="A published model to update. Repeatable. Default: all."),
    ] = None,
    state_dir: Annotated[Path | None, Option(help="As passed to serve.")] = None,
) -> None:
    """Learn from the outcomes that a service receives, and publish delta versions."""
    overrides = {name: value for name, value in locals().items() if value not in (None, [])}

    with suspend_garbage_collection():
        from clickodds_service.learning.runner import run_learners
        from clickodds_service.settings import load_settings
        from clickodds_training.online.trainer_factory import create_trainer

    run_learners(load_settings(overrides), create_trainer)
