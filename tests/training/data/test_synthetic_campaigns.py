"""The synthetic campaign log agrees with its own ground truth."""

import numpy as np
import polars as pl
import pytest

from clickodds.errors import InputError
from clickodds_cli.commands.generate import run_generate
from clickodds_training.data.synthetic_campaigns import CampaignLogGenerator, CampaignScenario

SCENARIO = CampaignScenario(
    funnel=True, click_rate=0.4, mean_delay_hours=36, window_days=3, positions=6
)


@pytest.fixture(scope="module")
def log():
    return pl.DataFrame.hstack(*CampaignLogGenerator(SCENARIO).generate_log(120_000))


@pytest.mark.parametrize("label", SCENARIO.labels)
@pytest.mark.parametrize("column", ["position", "campaign"])
def test_final_labels_follow_the_true_probabilities(log, label, column):
    sums = log.group_by(column).agg(pl.col(f"final_{label}", f"probability_{label}").sum())
    observed, expected = sums[f"final_{label}"].to_numpy(), sums[f"probability_{label}"].to_numpy()
    assert (np.abs(observed - expected) < 4 * np.sqrt(expected)).all()


def test_recent_conversions_are_censored(log):
    assert log["time"].is_sorted()
    assert (log["final_conversion"] <= log["click"]).all()
    assert log["conversion_time"].is_not_null().equals(log["conversion"] == 1)
    assert (log["conversion_time"] >= log["time"]).all()
    mature, latest = (
        log.filter(pl.col("time") < "2026-01-12"),
        log.filter(pl.col("time") > "2026-01-14"),
    )
    assert mature["conversion"].equals(mature["final_conversion"])
    assert latest["conversion"].sum() < 0.6 * latest["final_conversion"].sum()
    assert log.filter(campaign="campaign_19")["time"].min() >= "2026-01-13"


def test_position_is_confounded_with_the_item(log):
    items = log.group_by("item").agg(pl.col("position", "reference_click").mean())
    assert np.corrcoef(items["position"], items["reference_click"])[0, 1] < -0.5


def test_generate_writes_aligned_rows_and_truth(tmp_path):
    paths = {"out": tmp_path / "log.csv", "truth": tmp_path / "truth.csv"}
    run_generate(**paths, rows=3000, labels="like,share", mean_delay_hours=1, negative_rate=0.1)
    rows, truth = map(pl.read_csv, paths.values())
    assert rows["like"].equals(truth["final_like"])
    assert (len(rows), rows["like"].mean()) == (3000, pytest.approx(0.05 / 0.145, abs=0.03))
    with pytest.raises(InputError, match="at least two labels"):
        run_generate(paths["out"], labels="click", funnel=True)
