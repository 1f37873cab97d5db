"""The demo's online learning step: a synthetic campaign that the model has never seen."""

import time

import numpy as np
import polars as pl
import typer

from clickodds.client.http_client import Client
from clickodds.errors import ClickoddsError
from clickodds_training.data.synthetic import SyntheticDataGenerator

LEARNER_ENVIRONMENT = {
    "CLICKODDS_LEARN": "1",
    "CLICKODDS_UPDATE_INTERVAL_SECONDS": "1",
    "CLICKODDS_LABEL_WINDOW_SECONDS": "0",
}
_ROUND_COUNT, _ROWS_PER_ROUND, _CAMPAIGN_STRIDE = 12, 2000, 4
_ODDS_RATIO = 2.5
_UPDATE_TIMEOUT_SECONDS = 180


def _wait_for_new_version(client: Client, version: str) -> None:
    deadline = time.monotonic() + _UPDATE_TIMEOUT_SECONDS
    while client.model().version == version:
        if time.monotonic() > deadline:
            raise ClickoddsError("the learner published no delta version")
        time.sleep(0.1)


def learn_new_campaign(client: Client, generator: SyntheticDataGenerator) -> None:
    """Score rows, report their outcomes and print the campaign's next predictions."""
    typer.echo("  Impressions  Predicted rate  True rate  Version")
    is_new = np.arange(_ROWS_PER_ROUND) % _CAMPAIGN_STRIDE == 0
    for index in range(_ROUND_COUNT):
        frame, rates = generator.generate_frame(_ROWS_PER_ROUND, seed=2 + index)
        odds = rates / (1 - rates) * np.where(is_new, _ODDS_RATIO, 1)
        rates, ids = odds / (1 + odds), [f"{index}-{row}" for row in range(len(frame))]
        campaign = {
            name: pl.when(pl.Series(is_new)).then(pl.lit("new")).otherwise(pl.col(name).cast(str))
            for name in ("advertiser", "creative")
        }
        response = client.batch(
            frame.drop("click").with_columns(**campaign, request_id=pl.Series(ids))
        )
        typer.echo(
            f"  {index * is_new.sum():11,}  {np.mean(response.probabilities, where=is_new):14.4f}  "
            f"{rates[is_new].mean():9.4f}  {response.version}"
        )
        clicks = (np.random.default_rng(index).random(len(rates)) < rates).tolist()
        version = client.model().version
        client.outcomes(
            [{"request_id": name, "click": click} for name, click in zip(ids, clicks, strict=True)]
        )
        _wait_for_new_version(client, version)
