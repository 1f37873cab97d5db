"""The real datasets of the accuracy benchmark, and the peers that run on them."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from benchmarks.peers import CATBOOST, CLASSIC, DEEPCTR

SYNTHETIC = "synthetic"
PEERS = {
    "catboost": CATBOOST,
    "lightgbm": CLASSIC,
    "vowpal-wabbit": CLASSIC,
    "deepctr-deepfm": DEEPCTR,
    "sklearn-lr": CLASSIC,
}


@dataclass(frozen=True)
class Task:
    directory: str
    suffix: str = ".csv"
    label: str = "click"
    other_labels: tuple[str, ...] = ()
    lookups: dict[str, str] = field(default_factory=dict)
    """File stems by key column."""
    numeric: tuple[str, ...] = ()
    """The peers' numeric columns. clickodds infers its column types."""
    time: str | None = None
    """A column of epoch milliseconds. The peers get the weekday and hour that clickodds derives."""
    peer_columns: tuple[str, ...] = ()
    """The columns of clickodds' preset for the dataset, if it excludes any."""

    def get_path(self, stem: str) -> Path:
        return Path(os.environ["CLICKODDS_TEST_DATA"], self.directory, stem + self.suffix)

    def read_rows(self, stem: str) -> pl.DataFrame:
        path = self.get_path(stem)
        if self.suffix == ".csv":
            return pl.read_csv(path, infer_schema=False)
        return pl.read_parquet(path)

    def get_train_options(self) -> dict[str, object]:
        options: dict[str, object] = {"label": self.label, "ignore": self.other_labels}
        if self.lookups:
            options["lookup"] = {key: self.get_path(stem) for key, stem in self.lookups.items()}
        return options

    def write_peer_files(self, output_directory: Path) -> None:
        """Write the joined rows as train.csv and test.csv, and their description as task.json."""
        for split in ("train", "test"):
            rows = self.read_rows(split).drop(self.other_labels)
            for key, stem in self.lookups.items():
                rows = rows.join(self.read_rows(stem), key, "left", maintain_order="left")
            if self.peer_columns:
                rows = rows.select(self.label, *self.peer_columns)
            if self.time:
                rows = rows.sort(self.time) if split == "train" else rows
                time = pl.from_epoch(self.time, "ms").dt
                rows = rows.with_columns(weekday=time.weekday(), hour=time.hour()).drop(self.time)
            rows.rename({self.label: "label"}).write_csv(output_directory / f"{split}.csv")
        description = {"numeric": self.numeric, "has_time": self.time is not None}
        (output_directory / "task.json").write_text(json.dumps(description))


def _create_kuairand_task(label: str) -> Task:
    labels = ("click", "long_view", "like", "profile_enter", "comment", "follow", "forward", "hate")
    return Task(
        "kuairand",
        ".parquet",
        label,
        other_labels=tuple(name for name in labels if name != label),
        lookups={"user_id": "users", "video_id": "videos"},
        numeric=(
            *("duration_ms", "video_duration", "server_width", "server_height"),
            *("follow_user_num", "fans_user_num", "friend_user_num", "register_days"),
        ),
        time="timestamp",
    )


# The longest jobs first.
TASKS = {
    "kuairand-click": _create_kuairand_task("click"),
    "kuairand-like": _create_kuairand_task("like"),
    "census-income": Task(
        "census-income",
        ".parquet",
        "high_income",
        other_labels=("never_married",),
        numeric=(
            *("age", "hourly_wage", "capital_gains", "capital_losses", "dividends"),
            *("employer_size", "weeks_worked"),
        ),
    ),
    "movielens-pairs": Task("movielens-pairs", numeric=("year",)),
    "ipinyou": Task(
        "ipinyou",
        numeric=("slotprice",),
        peer_columns=(
            *("weekday", "hour", "useragent", "IP", "region", "city", "adexchange", "domain"),
            *("slotid", "slotwidth", "slotheight", "slotvisibility", "slotformat", "creative"),
            *("advertiser", "slotprice"),
        ),
    ),
    "avazu": Task("avazu"),
}
