"""Synthetic campaign logs with several targets, delayed labels and position bias."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pydantic

from clickodds.arrays import Float64Array, Int64Array
from clickodds.errors import InputError
from clickodds.schema.base import FrozenModel
from clickodds_training.io.output import write_tables

START_SECONDS = 1_767_225_600
"""2026-01-01T00:00:00Z, the start of every log."""
DELAY_SHAPES = ("exponential", "lognormal", "weibull", "bimodal")
"""Campaign N has the shape `DELAY_SHAPES[N % 4]`."""
CAMPAIGN_COUNT, NEW_CAMPAIGN_COUNT, NEW_CAMPAIGN_DAYS = 20, 2, 2
_ITEMS_PER_CAMPAIGN = 5
_CONTEXT_COLUMNS = ("device", "region", "site")
_RESERVED_COLUMNS = ("time", "campaign", "item", "position", *_CONTEXT_COLUMNS)
_FUNNEL_STAGE_RATE, _SECONDARY_RATE_DECAY = 0.25, 0.7
_EFFECT_STD, _TARGET_CORRELATION = 0.35, 0.6
_EXAMINATION_EXPONENT = 0.7
_DELAY_SAMPLE_SIZE = 4096
_DAY_SECONDS = 86_400
_CHUNK_SIZE = 100_000


class CampaignScenario(FrozenModel):
    """The ground truth of a synthetic campaign log."""

    labels: tuple[str, ...] = pydantic.Field(("click", "conversion"), min_length=1, max_length=64)
    funnel: bool = False
    click_rate: float = pydantic.Field(0.05, gt=0, lt=1)
    """The mean probability of the first label, at position 1."""
    site_count: int = pydantic.Field(200, ge=1, le=10_000_000)
    days: float = pydantic.Field(14, gt=0, le=3650)
    mean_delay_hours: float = pydantic.Field(0, ge=0, le=1e5)
    """If positive, the last label is delayed, with a shape and a mean that differ by campaign."""
    window_days: float = pydantic.Field(7, gt=0, le=3650)
    """A positive with a longer delay is never logged."""
    positions: int = pydantic.Field(0, ge=0, le=1000)
    """If positive, better items tend to be shown earlier, and later positions are seen less."""
    seed: int = pydantic.Field(0, ge=0)

    @pydantic.field_validator("labels")
    @classmethod
    def _validate_labels(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        columns = (*labels, f"{labels[-1]}_time", *_RESERVED_COLUMNS)
        if len(set(columns)) < len(columns):
            raise ValueError(f"labels must be distinct, and none of {', '.join(_RESERVED_COLUMNS)}")
        return labels

    @pydantic.field_validator("funnel")
    @classmethod
    def _validate_funnel(cls, funnel: bool, info: pydantic.ValidationInfo) -> bool:
        if funnel and len(info.data.get("labels", ())) == 1:
            raise ValueError("a funnel needs at least two labels")
        return funnel


class CampaignLog(NamedTuple):
    rows: pl.DataFrame
    """In time order, with the labels as known at the end of the log."""
    truth: pl.DataFrame
    """For each row and label: `probability_LABEL` per impression and within the window,
    `reference_LABEL`, the same at position 1, and `final_LABEL`, the label after the window."""


def _sample_delays(random: np.random.Generator, shape: str, mean: float) -> Float64Array:
    size = _DELAY_SAMPLE_SIZE
    delays: Float64Array = {
        "exponential": random.exponential(size=size),
        "lognormal": random.lognormal(sigma=1.2, size=size),
        "weibull": random.weibull(2.5, size),
        # Either within the session, or around a later deadline.
        "bimodal": np.where(
            random.random(size) < 0.5, random.exponential(0.02, size), random.gamma(9, 0.2, size)
        ),
    }[shape]
    scaled: Float64Array = np.ceil(delays * mean / delays.mean())
    return scaled


def _format_times(offsets_seconds: Float64Array) -> pl.Series:
    """NaN becomes null."""
    seconds = pl.Series(START_SECONDS + offsets_seconds).fill_nan(None).cast(pl.Int64)
    return pl.from_epoch(seconds).dt.strftime("%Y-%m-%dT%H:%M:%SZ")


class CampaignLogGenerator:
    """Logistic ground truth for correlated targets. Two campaigns start two days from the end."""

    def __init__(self, scenario: CampaignScenario) -> None:
        self.scenario = scenario
        random, target_count = np.random.default_rng([scenario.seed, 0]), len(scenario.labels)
        item_count = CAMPAIGN_COUNT * _ITEMS_PER_CAMPAIGN
        self._duration_seconds = scenario.days * _DAY_SECONDS
        self._context_sizes = dict(zip(_CONTEXT_COLUMNS, (4, 12, scenario.site_count), strict=True))

        def sample_effects(*shape: int) -> Float64Array:
            shared = random.normal(size=(*shape, 1)) * np.sqrt(_TARGET_CORRELATION)
            separate = random.normal(size=(*shape, target_count)) * np.sqrt(1 - _TARGET_CORRELATION)
            effects: Float64Array = _EFFECT_STD * (shared + separate)
            return effects

        sizes = {"campaign": CAMPAIGN_COUNT, "item": item_count, **self._context_sizes}
        self._effects = {name: sample_effects(size) for name, size in sizes.items()}
        self._interactions = sample_effects(CAMPAIGN_COUNT, sizes["device"])
        campaign_effects = self._effects["campaign"].repeat(_ITEMS_PER_CAMPAIGN, axis=0)
        quality = (campaign_effects + self._effects["item"])[:, 0]
        ranks = np.argsort(np.argsort(-quality - random.normal(0, _EFFECT_STD, item_count)))
        self._usual_positions = 1 + ranks / (item_count - 1) * (scenario.positions - 1)
        means = 3600 * scenario.mean_delay_hours * random.uniform(0.4, 1.6, CAMPAIGN_COUNT)
        self.delays_seconds = np.array(
            [
                _sample_delays(random, DELAY_SHAPES[campaign % len(DELAY_SHAPES)], mean)
                for campaign, mean in enumerate(means)
            ]
        )
        """[campaign_count, sample_size]: each campaign's equally likely delays."""
        self._biases = np.zeros(target_count)
        self._fit_biases(random)

    def _fit_biases(self, random: np.random.Generator) -> None:
        scenario = self.scenario
        rates = scenario.click_rate * _SECONDARY_RATE_DECAY ** np.arange(len(scenario.labels))
        if scenario.funnel:
            rates[1:] = _FUNNEL_STAGE_RATE
        indices = self._sample_indices(random, random.uniform(0, self._duration_seconds, 20_000))
        for _ in range(12):
            means = self._compute_stage_probabilities(indices).mean(axis=0)
            self._biases += np.log(rates / (1 - rates)) - np.log(means / (1 - means))

    def _sample_indices(
        self, random: np.random.Generator, times: Float64Array
    ) -> dict[str, Int64Array]:
        is_early = times < self._duration_seconds - NEW_CAMPAIGN_DAYS * _DAY_SECONDS
        campaigns = random.integers(CAMPAIGN_COUNT - NEW_CAMPAIGN_COUNT * is_early)
        items = campaigns * _ITEMS_PER_CAMPAIGN + random.integers(
            _ITEMS_PER_CAMPAIGN, size=len(times)
        )
        # Squaring skews the distribution toward low indices.
        return {"campaign": campaigns, "item": items} | {
            name: (random.random(len(times)) ** 2 * size).astype(np.int64)
            for name, size in self._context_sizes.items()
        }

    def _compute_stage_probabilities(self, indices: dict[str, Int64Array]) -> Float64Array:
        """[row_count, target_count]. In a funnel, each is conditional on the preceding label."""
        logits = self._biases + self._interactions[indices["campaign"], indices["device"]]
        logits += sum(effects[indices[name]] for name, effects in self._effects.items())
        probabilities: Float64Array = 1 / (1 + np.exp(-logits))
        return probabilities

    def _sample_rows(self, random: np.random.Generator, times: Float64Array) -> CampaignLog:
        scenario, row_count = self.scenario, len(times)
        indices = self._sample_indices(random, times)
        columns = {"time": _format_times(times)}
        columns |= {name: f"{name}_" + pl.Series(each).cast(str) for name, each in indices.items()}
        reference = self._compute_stage_probabilities(indices)
        labels = random.random(reference.shape) < reference
        if scenario.funnel:
            reference, labels = reference.cumprod(axis=1), np.logical_and.accumulate(labels, axis=1)
        examination = np.ones((row_count, 1))
        if scenario.positions:
            noise = random.normal(0, scenario.positions / 4, row_count)
            positions = np.rint(self._usual_positions[indices["item"]] + noise)
            positions = positions.clip(1, scenario.positions)
            columns["position"] = pl.Series(positions).cast(pl.Int16)
            examination = positions[:, None] ** -_EXAMINATION_EXPONENT
            labels &= random.random((row_count, 1)) < examination
        observed, time_columns = labels.copy(), {}
        if scenario.mean_delay_hours:
            campaigns, window_seconds = indices["campaign"], scenario.window_days * _DAY_SECONDS
            samples = random.integers(_DELAY_SAMPLE_SIZE, size=row_count)
            delays = self.delays_seconds[campaigns, samples]
            reference[:, -1] *= (self.delays_seconds <= window_seconds).mean(axis=1)[campaigns]
            labels[:, -1] &= delays <= window_seconds
            observed[:, -1] = labels[:, -1] & (times + delays < self._duration_seconds)
            label_times = np.where(observed[:, -1], times + delays, np.nan)
            time_columns[f"{scenario.labels[-1]}_time"] = _format_times(label_times)
        columns |= dict(
            zip(scenario.labels, map(pl.Series, observed.T.astype(np.int8)), strict=True)
        )
        truth = {
            f"{prefix}_{label}": values[:, index]
            for prefix, values in (
                ("probability", reference * examination),
                ("reference", reference),
                ("final", labels.astype(np.int8)),
            )
            for index, label in enumerate(scenario.labels)
        }
        return CampaignLog(pl.DataFrame(columns | time_columns), pl.DataFrame(truth))

    def generate_chunks(
        self, row_count: int, seed: int = 0, negative_rate: float = 1.0
    ) -> Iterator[CampaignLog]:
        """Yield `row_count` rows in time order.

        Args:
            seed: Selects an independent sample of the same period from the same ground truth.
            negative_rate: The fraction of rows to keep among those whose first label is 0.
        """
        if row_count < 1:
            raise InputError(f"the row count must be at least 1, got {row_count}")
        if not 0 < negative_rate <= 1:
            raise InputError(f"the negative rate must be in (0, 1], got {negative_rate}")
        random = np.random.default_rng([seed, 1])
        for start in range(0, row_count, _CHUNK_SIZE):
            size, parts = min(_CHUNK_SIZE, row_count - start), list[CampaignLog]()
            period = np.array([start, start + size]) / row_count * self._duration_seconds
            sample_size = min(_CHUNK_SIZE, int(size / negative_rate))
            while sum(len(part.rows) for part in parts) < size:
                log = self._sample_rows(
                    random, np.floor(random.uniform(period[0], period[1], sample_size))
                )
                keep_mask = log.rows[self.scenario.labels[0]].to_numpy() == 1
                keep_mask |= random.random(sample_size) < negative_rate
                parts.append(CampaignLog(log.rows.filter(keep_mask), log.truth.filter(keep_mask)))
            rows, truth = _concatenate_logs(parts)
            order = rows["time"][:size].arg_sort()
            yield CampaignLog(rows[order], truth[order])

    def generate_log(
        self, row_count: int, seed: int = 0, negative_rate: float = 1.0
    ) -> CampaignLog:
        """Concatenate the output of `generate_chunks`."""
        return _concatenate_logs(list(self.generate_chunks(row_count, seed, negative_rate)))

    def write_log(
        self,
        path: Path,
        row_count: int,
        seed: int = 0,
        negative_rate: float = 1.0,
        truth_path: Path | None = None,
    ) -> None:
        """Write CSV, TSV or Parquet files. The truth is generated in a second pass."""
        for field, output_path in (("rows", path), ("truth", truth_path)):
            if output_path is not None:
                chunks = self.generate_chunks(row_count, seed, negative_rate)
                write_tables(output_path, (getattr(chunk, field).to_arrow() for chunk in chunks))


def _concatenate_logs(logs: list[CampaignLog]) -> CampaignLog:
    return CampaignLog(pl.concat(log.rows for log in logs), pl.concat(log.truth for log in logs))
