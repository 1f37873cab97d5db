from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from clickodds_cli.options import ModelArgument
from clickodds_cli.startup import suspend_garbage_collection


def run_export(
    model: ModelArgument, out: Annotated[Path, Option(help="The output .onnx file.")]
) -> None:
    """Export a standalone ONNX model that includes the embedding table."""
    from rich import filesize

    with suspend_garbage_collection():
        from clickodds.artifacts.bundle import Bundle
        from clickodds_training.export.standalone import export_standalone_model

    bundle = Bundle.open(model)
    export_standalone_model(bundle, out)
    size = filesize.decimal(out.stat().st_size)
    typer.echo(
        f"Wrote version {bundle.manifest.version} to {out} ({size}). "
        "Its inputs are feature hashes; docs/guides/export.md shows how to compute them."
    )
