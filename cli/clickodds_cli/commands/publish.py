from typing import Annotated

import typer
from typer import Option

from clickodds_cli.options import ModelArgument, ModelNameOption
from clickodds_cli.startup import suspend_garbage_collection


def run_publish(
    model: ModelArgument,
    redis: Annotated[
        str, Option(envvar="CLICKODDS_REDIS", metavar="URL", help="A redis:// or rediss:// URL.")
    ],
    name: ModelNameOption = None,
    activate: Annotated[
        bool, Option("--activate", help="Make the version live, and wait for all workers.")
    ] = False,
    force: Annotated[
        bool,
        Option("--force", help="Activate it even if its labels or required inputs changed."),
    ] = False,
    float16: Annotated[
        bool, Option("--float16", help="Store the embeddings in half precision.")
    ] = False,
    keep: Annotated[
        int, Option(min=1, help="The number of recent versions to retain, besides those in use.")
    ] = 3,
) -> None:
    """Publish a model version to Redis. A model's first version becomes live immediately."""
    with suspend_garbage_collection():
        from clickodds_service.rollout.publishing import PublishOptions, publish_version

    options = PublishOptions(name, activate, "float16" if float16 else None, keep, force)
    publish_version(model, redis, options, typer.echo)
