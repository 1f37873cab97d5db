"""Synthetic logs in the iPinYou format, with known ground-truth click probabilities."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from clickodds.arrays import Float32Array, Float64Array, Int64Array
from clickodds.errors import InputError
from clickodds_training.io.output import write_tables

COLUMNS = (
    *("click", "weekday", "hour", "bidid", "logtype", "userid", "useragent", "IP", "region"),
    *("city", "adexchange", "domain", "url", "urlid", "slotid", "slotwidth", "slotheight"),
    *("slotvisibility", "slotformat", "slotprice", "creative", "bidprice", "payprice"),
    *("keypage", "advertiser", "usertag"),
)
_SYSTEMS, _BROWSERS = ("windows", "android", "ios", "mac"), ("chrome", "safari", "firefox")
_LOW_CARDINALITY_FIELDS: dict[str, list[object]] = {
    "weekday": [*range(7)],
    "hour": [*range(24)],
    "useragent": [f"{system}_{browser}" for system in _SYSTEMS for browser in _BROWSERS],
    "region": [*range(1, 36)],
    "city": [*range(1, 371)],
    "adexchange": [1, 2, 3, 4],
    "slotwidth": [300, 728, 1000, 336, 950, 160, 250, 200],
    "slotheight": [250, 90, 280, 600, 200, 60],
    "slotvisibility": ["Na", "FirstView", "SecondView", "OtherView"],
    "slotformat": ["Na", "Fixed", "Pop"],
    "slotprice": [0, 5, 30, 70, 150],
    "creative": [*range(7300, 7340)],
    "advertiser": [1458, 3386, 3427, 3358, 2259, 3476, 2821, 2261, 2997],
}
# The fraction of the remaining distinct values that each field receives.
_HIGH_CARDINALITY_FIELDS = {"IP": 0.75, "slotid": 0.19, "domain": 0.06}
_INTERACTIONS = (
    ("advertiser", "useragent"),
    ("slotwidth", "adexchange"),
    ("slotvisibility", "slotprice"),
    ("creative", "slotformat"),
)
_MAIN_EFFECT_STD, _INTERACTION_EFFECT_STD = 0.2, 0.6
_CHUNK_SIZE = 100_000


def _generate_hex_strings(random: np.random.Generator, count: int, length: int) -> pl.Series:
    return pl.Series(random.bytes(count * length // 2).hex(" ", length // 2).split())


def _generate_subnets(random: np.random.Generator, count: int) -> pl.Series:
    prefixes = pl.Series(random.choice(222 << 16, count, replace=False) + (1 << 16))
    octets = (prefixes // 65536, prefixes // 256 % 256, prefixes % 256)
    return pl.select(pl.format("{}.{}.{}.*", *octets)).to_series()


def _generate_non_feature_columns(
    random: np.random.Generator, row_count: int
) -> dict[str, pl.Series | pl.Expr]:
    """Generate the columns that the iPinYou preset excludes."""
    tags = pl.Series(["null", "10063", "10006,10110", "10057,10083,10077,10059,10110"])
    return {
        "bidid": _generate_hex_strings(random, row_count, 32),
        "logtype": pl.lit(1),
        "userid": "u_" + _generate_hex_strings(random, row_count, 18),
        "url": _generate_hex_strings(random, 1000, 32).gather(
            random.integers(1000, size=row_count)
        ),
        "urlid": pl.lit("null"),
        "bidprice": pl.lit(300),
        "payprice": pl.Series(random.integers(1, 300, row_count)),
        "keypage": pl.lit("d29e59bf0f7f8243858b8183f14d4412"),
        "usertag": tags.gather(random.integers(len(tags), size=row_count)),
    }


class SyntheticDataGenerator:
    """A ground-truth click model with main effects and pairwise feature interactions.

    Each interaction has zero mean over either of its two fields, so logistic regression cannot
    learn it.

    Args:
        seed: Determines the field values and their effects.
        click_rate: The mean click probability before negative sampling.
        value_count: The approximate number of distinct values over all 16 fields.
    """

    def __init__(self, seed: int = 0, click_rate: float = 0.05, value_count: int = 2000) -> None:
        if not 0 < click_rate < 1:
            raise InputError(f"the click rate must be between 0 and 1, got {click_rate}")
        if not 1 <= value_count <= 10_000_000:
            raise InputError(
                f"the number of values must be between 1 and 10,000,000, got {value_count}"
            )
        random = np.random.default_rng([seed, 0])
        self._values = {
            field: pl.Series(values) for field, values in _LOW_CARDINALITY_FIELDS.items()
        }
        remaining_count = value_count - sum(map(len, _LOW_CARDINALITY_FIELDS.values()))
        for field, fraction in _HIGH_CARDINALITY_FIELDS.items():
            count = max(round(remaining_count * fraction), 2)
            if field == "IP":
                self._values[field] = _generate_subnets(random, count)
            else:
                self._values[field] = _generate_hex_strings(random, count, 20)
        self._main_effects = {
            field: random.normal(0, _MAIN_EFFECT_STD, len(values))
            for field, values in self._values.items()
        }
        self._interaction_effects = {
            (left, right): np.outer(
                self._sample_factor(random, left), self._sample_factor(random, right)
            )
            for left, right in _INTERACTIONS
        }
        self._bias = 0.0
        indices = self._sample_value_indices(random, 2 * _CHUNK_SIZE)
        while abs(error := np.log(click_rate / self._compute_probabilities(indices).mean())) > 1e-3:
            self._bias += error / (1 - click_rate)

    def _sample_factor(self, random: np.random.Generator, field: str) -> Float64Array:
        """Sample one latent factor per value, with zero mean under the value distribution."""
        count = len(self._values[field])
        frequencies = np.diff(np.sqrt(np.arange(count + 1) / count))
        factor = random.normal(size=count)
        factor -= frequencies @ factor
        scaled: Float64Array = factor * np.sqrt(_INTERACTION_EFFECT_STD / (frequencies @ factor**2))
        return scaled

    def _sample_value_indices(
        self, random: np.random.Generator, row_count: int
    ) -> dict[str, Int64Array]:
        # Squaring skews the distribution toward low indices.
        return {
            field: (random.random(row_count) ** 2 * len(values)).astype(np.int64)
            for field, values in self._values.items()
        }

    def _compute_probabilities(self, indices: dict[str, Int64Array]) -> Float64Array:
        logits = self._bias + sum(self._main_effects[field][indices[field]] for field in indices)
        for (left, right), effects in self._interaction_effects.items():
            logits += effects[indices[left], indices[right]]
        probabilities: Float64Array = 1 / (1 + np.exp(-logits))
        return probabilities

    def generate_chunks(
        self, row_count: int, seed: int = 0, negative_rate: float = 1.0
    ) -> Iterator[tuple[pl.DataFrame, Float32Array]]:
        """Yield chunks of rows with their true click probabilities.

        Args:
            row_count: The total number of rows after negative sampling.
            seed: Selects an independent sample from the same click model.
            negative_rate: The negative sampling rate. It does not affect the probabilities.
        """
        if row_count < 1:
            raise InputError(f"the row count must be at least 1, got {row_count}")
        if not 0 < negative_rate <= 1:
            raise InputError(f"the negative rate must be in (0, 1], got {negative_rate}")
        random, remaining_count = np.random.default_rng([seed, 1]), row_count
        while remaining_count:
            sample_size = min(_CHUNK_SIZE, int(remaining_count / negative_rate))
            indices = self._sample_value_indices(random, sample_size)
            probabilities = self._compute_probabilities(indices)
            labels = random.random(sample_size) < probabilities
            keep_mask = labels | (random.random(sample_size) < negative_rate)
            selected = np.flatnonzero(keep_mask)[:remaining_count]
            if len(selected):
                features = {
                    field: values.gather(indices[field][selected])
                    for field, values in self._values.items()
                }
                frame = pl.DataFrame(features).with_columns(
                    click=pl.Series(labels[selected], dtype=pl.Int8),
                    **_generate_non_feature_columns(random, len(selected)),
                )
                yield frame.select(COLUMNS), probabilities[selected].astype(np.float32)
            remaining_count -= len(selected)

    def generate_frame(
        self, row_count: int, seed: int = 0, negative_rate: float = 1.0
    ) -> tuple[pl.DataFrame, Float32Array]:
        """Concatenate the output of `generate_chunks`."""
        chunks = self.generate_chunks(row_count, seed, negative_rate)
        frames, probabilities = zip(*chunks, strict=True)
        return pl.concat(frames), np.concatenate(probabilities)

    def write_log(
        self, path: Path, row_count: int, seed: int = 0, negative_rate: float = 1.0
    ) -> Float32Array:
        """Write a CSV, TSV or Parquet file, and return the true click probabilities."""
        true_probabilities = []

        def iterate_frames() -> Iterator[pl.DataFrame]:
            for frame, probabilities in self.generate_chunks(row_count, seed, negative_rate):
                true_probabilities.append(probabilities)
                yield frame

        write_tables(Path(path), (frame.to_arrow() for frame in iterate_frames()))
        return np.concatenate(true_probabilities)
