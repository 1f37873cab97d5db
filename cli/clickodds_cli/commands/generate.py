from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from clickodds.errors import InputError
from clickodds_cli.options import NAME_LIST_METAVAR, validate_options
from clickodds_cli.startup import suspend_garbage_collection

_CAMPAIGN_PANEL = "Campaign log: any of these options selects it"


def _create_option(text: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=_CAMPAIGN_PANEL, **options)


def run_generate(
    out: Annotated[Path, Option(help="The output file: .csv, .tsv or .parquet.")],
    rows: Annotated[int, Option(min=1, help="The number of rows.")] = 100_000,
    click_rate: Annotated[float, Option(help="The CTR before negative sampling.")] = 0.05,
    values: Annotated[int, Option(help="The number of distinct values over all fields.")] = 2000,
    negative_rate: Annotated[float, Option(help="The fraction of non-clicks to keep.")] = 1.0,
    seed: Annotated[int, Option(min=0, help="The random seed for sampling rows.")] = 0,
    world: Annotated[
        int, Option(min=0, help="The random seed of the ground-truth values and effects.")
    ] = 0,
    labels: Annotated[
        str | None,
        _create_option(
            "The labels. Default: click,conversion.",
            "--label",
            "--labels",
            metavar=NAME_LIST_METAVAR,
        ),
    ] = None,
    funnel: Annotated[
        bool, _create_option("Make each label conditional on the one before it.")
    ] = False,
    days: Annotated[float | None, _create_option("The period of the log. Default: 14.")] = None,
    mean_delay_hours: Annotated[
        float | None, _create_option("Delay the last label, and add the column LABEL_time.")
    ] = None,
    window_days: Annotated[
        float | None, _create_option("The longest delay that is logged. Default: 7.")
    ] = None,
    positions: Annotated[
        int | None, _create_option("Add a position from 1 to this value, confounded with the item.")
    ] = None,
    truth: Annotated[
        Path | None, _create_option("Also write each row's true probabilities to this file.")
    ] = None,
) -> None:
    """Generate a synthetic log with known probabilities: iPinYou's format, or a campaign log."""
    with suspend_garbage_collection():
        from clickodds_training.config.data_settings import parse_name_list
        from clickodds_training.data.synthetic import SyntheticDataGenerator
        from clickodds_training.data.synthetic_campaigns import (
            CampaignLogGenerator,
            CampaignScenario,
        )

    options = {
        "labels": parse_name_list(labels),
        "funnel": funnel or None,
        "days": days,
        "mean_delay_hours": mean_delay_hours,
        "window_days": window_days,
        "positions": positions,
    }
    overrides = {name: value for name, value in options.items() if value is not None}
    if overrides or truth:
        if truth and truth.resolve() == out.resolve():
            raise InputError(f"--truth and --out both name {out}")
        scenario = validate_options(
            CampaignScenario,
            click_rate=click_rate,
            site_count=max(values // 10, 1),
            seed=world,
            **overrides,
        )
        CampaignLogGenerator(scenario).write_log(out, rows, seed, negative_rate, truth)
        typer.echo(f"Wrote {rows:,} synthetic rows to {out}; labels: {', '.join(scenario.labels)}")
        return
    generator = SyntheticDataGenerator(seed=world, click_rate=click_rate, value_count=values)
    mean = generator.write_log(out, rows, seed, negative_rate).mean(dtype=float)
    typer.echo(f"Wrote {rows:,} synthetic rows to {out}; mean true click probability {mean:.6f}")
