"""Predicted over true probability on synthetic logs with delayed conversions or position bias.

python benchmarks/bias_correction.py [--rows 400000] [--model fnn] [--seeds 1] [delay] [position]
"""

import argparse
import tempfile

import numpy as np
import polars as pl
from target_checker import TargetChecker

from clickodds import Predictor
from clickodds_training import train
from clickodds_training.data.synthetic_campaigns import (
    CAMPAIGN_COUNT,
    NEW_CAMPAIGN_COUNT,
    CampaignLogGenerator,
    CampaignScenario,
)

TEST_ROW_COUNT = 100_000
LABEL_TIME = {"label_time": "conversion=conversion_time", "label_window": "7d"}


def train_predictor(rows, arguments, **options):
    with tempfile.TemporaryDirectory() as directory:
        common = {"model": arguments.model, "effort": arguments.effort}
        return Predictor.load(train(rows, directory, quiet=True, report=False, **common, **options))


def print_ratios(name, predicted, truth, masks):
    ratios = {group: predicted[mask].sum() / truth[mask].sum() for group, mask in masks.items()}
    cells = "".join(f"  {group} {ratio:.3f}" for group, ratio in ratios.items())
    print(f"{name:<22}{cells}", flush=True)
    return ratios


def measure_delay(arguments, seed, checker):
    scenario = CampaignScenario(funnel=True, click_rate=0.2, mean_delay_hours=36, seed=seed)
    generator = CampaignLogGenerator(scenario)
    rows, truth = generator.generate_log(arguments.rows)
    test_rows, test_truth = generator.generate_log(TEST_ROW_COUNT, seed=1)
    days = test_rows["time"].str.head(10)
    campaigns = test_rows["campaign"].str.strip_prefix("campaign_").cast(int).to_numpy()
    masks = {
        "overall": np.ones(TEST_ROW_COUNT, bool),
        "latest day": (days == days.max()).to_numpy(),
        "new campaigns": campaigns >= CAMPAIGN_COUNT - NEW_CAMPAIGN_COUNT,
    }
    unlabeled = rows.drop("conversion_time")
    runs = {
        "naive": (unlabeled, {}),
        "corrected": (rows, LABEL_TIME),
        "oracle": (unlabeled.with_columns(conversion=truth["final_conversion"]), {}),
    }
    for name in runs if arguments.baselines else ["corrected"]:
        log, options = runs[name]
        predictor = train_predictor(
            log, arguments, label="click,conversion", funnel=True, **options
        )
        predicted = predictor.predict_targets(test_rows)["conversion"]
        expected = test_truth["probability_conversion"].to_numpy()
        ratios = print_ratios(f"delay, {name}", predicted, expected, masks)
        if name == "corrected":
            checker.check_target("error overall", abs(ratios["overall"] - 1), maximum=0.05)
            checker.check_target("error, latest day", abs(ratios["latest day"] - 1), maximum=0.1)


def measure_position(arguments, seed, checker):
    scenario = CampaignScenario(labels=("click",), click_rate=0.1, positions=10, seed=seed)
    generator = CampaignLogGenerator(scenario)
    rows = generator.generate_log(arguments.rows).rows
    test_rows, test_truth = generator.generate_log(TEST_ROW_COUNT, seed=1)
    usual = test_rows.select(pl.col("position").mean().over("item")).to_series().to_numpy()
    masks = {
        "overall": np.ones(TEST_ROW_COUNT, bool),
        "usually first": usual <= np.quantile(usual, 0.2),
        "usually last": usual >= np.quantile(usual, 0.8),
    }
    requests, expected = test_rows.drop("position"), test_truth["reference_click"].to_numpy()
    if arguments.baselines:
        naive = train_predictor(rows.drop("position"), arguments)
        print_ratios("position, naive", naive.predict(requests), expected, masks)
    predictor = train_predictor(rows, arguments, position="position")
    ratios = print_ratios("position, corrected", predictor.predict(requests), expected, masks)
    shown = test_truth["probability_click"].to_numpy()
    print_ratios("  at shown position", predictor.predict(test_rows), shown, masks)
    for group in ("usually first", "usually last"):
        checker.check_target(f"error, {group}", abs(ratios[group] - 1), maximum=0.05)


def main():
    benchmarks = {"delay": measure_delay, "position": measure_position}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(benchmarks))
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--model", default="fnn")
    parser.add_argument("--effort", type=float, default=1)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--no-baselines", dest="baselines", action="store_false")
    arguments, checker = parser.parse_args(), TargetChecker()
    for name in arguments.names:
        for seed in range(arguments.seeds):
            benchmarks[name](arguments, seed, checker)
    checker.exit()


if __name__ == "__main__":
    main()
