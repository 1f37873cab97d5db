from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def run_demo(
    data: Annotated[Path | None, Argument(help="A click log. Default: a synthetic log.")] = None,
    out: Annotated[Path, Option(help="The model directory.")] = Path("models/demo"),
    label: Annotated[str, Option(help="The label column.")] = "click",
    rows: Annotated[int, Option(min=1000, help="The row count of the synthetic log.")] = 50_000,
) -> None:
    """Train and serve a baseline, then train an FNN and reload the service without downtime."""
    from clickodds_cli.demo_runner import run_demo_steps

    run_demo_steps(data, out, label, rows)
