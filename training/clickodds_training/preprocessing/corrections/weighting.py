"""Weights the negatives of each target, so that every row counts as mature and at the reference.

Labels stay 0 or 1, so the loss, the counts, validation and calibration are all corrected alike.
A label that may not have arrived and an item that may not have been seen are the same kind of
censoring. Multiplying a position's negatives by exp(offset) then gives it the reference's odds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from clickodds.arrays import BoolArray, Float64Array, HashArray, Int64Array
from clickodds.artifacts.delay_model import DelayModel, compute_negative_weights
from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.position_effects import get_position_indices
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.data.targets import mask_unreached_stages
from clickodds_training.io.label_times import LabelCutoff, compute_ages, compute_delays
from clickodds_training.preprocessing.corrections import position_effects
from clickodds_training.preprocessing.encoding.bucketizer import Bucketizer
from clickodds_training.preprocessing.encoding.spill import RowMetadata, SpilledLog
from clickodds_training.preprocessing.planning.feature_plan import FeaturePlan
from clickodds_training.statistics import delays
from clickodds_training.statistics.additive_model import AdditiveModel, AdditiveSample, sample_rows
from clickodds_training.threads import map_in_order

MAX_SAMPLE_CELLS, MAX_ROWS_PER_CLASS, MAX_NEGATIVES_PER_POSITIVE = 8_000_000, 200_000, 8
MIN_POSITIVES_TO_REFIT = 1000
"""With fewer, or with a log shorter than the delays, a warm start keeps its parent's delays."""


@dataclass(frozen=True)
class Corrections:
    spilled: SpilledLog
    summary: dict[str, Any] = field(default_factory=dict)
    """The entries of `DataSummary` that describe the corrections."""
    notes: tuple[str, ...] = ()


@dataclass
class RowWeighter:
    spilled: SpilledLog
    bucketizer: Bucketizer
    plan: FeaturePlan
    settings: DataSettings
    cutoff: LabelCutoff | None
    previous: Manifest | None

    def __post_init__(self) -> None:
        self._schema, self._targets = self.bucketizer.schema, range(len(self.plan.labels))
        labels = self.previous.labels if self.previous else ()
        stored = self.previous.reading.delays if self.previous else {}
        self._previous_delays = {labels.index(label): model for label, model in stored.items()}
        self._delays: dict[int, DelayModel] = {}

    def correct_rows(self) -> Corrections:
        """Fit the delays and the position effects, and write the spill's `corrections`."""
        if not (self.cutoff or self._schema.position_field):
            return Corrections(self.spilled)
        with threadpool_limits(1, "blas"):  # The products are small.
            return self._fit_and_weight_rows()

    def _fit_and_weight_rows(self) -> Corrections:
        position_field, labels = self._schema.position_field, self.plan.labels
        class_counts = np.zeros((len(labels), 2))
        for _, metadata in self._iterate_metadata():
            class_counts += (self._get_labels(metadata)[..., None] == (0, 1)).sum(axis=0)
        for target in self.plan.label_times:
            self._delays[target] = self._fit_delays(target, class_counts[target, 1])
        precision = position_effects.build_position_precision(position_field)
        models = [
            AdditiveModel(self._schema, self._draw_sample(target, counts), precision)
            for target, counts in enumerate(np.maximum(class_counts, 1))
        ]
        summary: dict[str, Any] = {
            "delays": {labels[target]: model for target, model in self._delays.items()}
        }
        notes = [_describe_delays(label, model) for label, model in summary["delays"].items()]
        effects = self.previous.reading.position if self.previous else None
        if position_field:
            reference = effects.reference if effects else self.settings.reference_position
            fitted = position_effects.fit_position_effects(
                position_field, reference, models, self.plan.funnel
            )
            summary["position"] = effects = effects or fitted
            notes.append(
                f"The metrics, and requests without {position_field.column!r}, are at "
                f"position {effects.reference}."
            )
        tables = position_effects.build_training_tables(effects, models)
        chunks = map_in_order(
            lambda item: self._weight_chunk(*item, models, *tables), self._iterate_metadata()
        )
        return Corrections(self.spilled.replace_metadata(chunks), summary, tuple(notes))

    def _iterate_metadata(self) -> Iterator[tuple[slice, RowMetadata]]:
        for chunk in self.spilled.iterate_chunks():
            yield chunk, self.spilled.read_metadata(chunk)

    def _get_labels(self, metadata: RowMetadata) -> Float64Array:
        """Return the labels to fit on, NaN elsewhere. Rows that a parent has learned are valid."""
        is_used = (metadata["weight"] > 0) | metadata["learned"]
        labels = mask_unreached_stages(metadata["labels"], self.plan.funnel)
        return np.where(is_used[:, None], labels.astype(np.float64), np.nan)

    def _read_sample(self, target: int, rates: Float64Array) -> tuple[HashArray, RowMetadata]:
        random, hashes, rows = np.random.default_rng([self.settings.seed, target]), [], []
        for chunk, metadata in self._iterate_metadata():
            mask = sample_rows(self._get_labels(metadata)[:, target], rates, random)
            hashes.append(self.bucketizer.read_rows(chunk, np.flatnonzero(mask)))
            rows.append(metadata[mask])
        sample = np.concatenate(rows)
        sample["weight"][sample["weight"] == 0] = 1
        return np.concatenate(hashes), sample

    def _fit_delays(self, target: int, positive_count: float) -> DelayModel:
        assert self.cutoff is not None
        rates = np.array([0, delays.MAX_POSITIVES / max(positive_count, 1)])
        hashes, rows = self._read_sample(target, rates)
        seconds = compute_delays(rows["time"], rows["label_times"])[:, target]
        mask, column = ~np.isnan(seconds), self.plan.label_times[target]
        ages = compute_ages(rows["time"][mask], self.cutoff.as_of)
        weights = rows["weight"][mask].astype(np.float64)
        observed = delays.ObservedDelays(hashes[mask], seconds[mask], ages, weights)
        if (parent := self._previous_delays.get(target)) and (
            len(ages) < MIN_POSITIVES_TO_REFIT or observed.horizon < parent.edges[-1] / 2
        ):
            return parent.model_copy(update={"as_of": self.cutoff.as_of, "column": column})
        return delays.fit_delay_model(self._schema, observed, column, self.cutoff)

    def _draw_sample(self, target: int, class_counts: Float64Array) -> AdditiveSample:
        limit = min(MAX_ROWS_PER_CLASS, MAX_SAMPLE_CELLS / 2 / self._schema.row_width)
        limit = min(limit, max(MAX_NEGATIVES_PER_POSITIVE * class_counts.min(), 10_000))
        rates = np.minimum(limit / class_counts, 1)
        hashes, rows = self._read_sample(target, rates)
        labels, weights = rows["labels"][:, target].astype(np.float64), rows["weight"].astype(float)
        negative_rate = self.settings.negative_rate or 1.0
        if target:
            weights[rows["labels"][:, 0] == 0] /= negative_rate
        else:
            rates[0] *= negative_rate
        weights /= weights[labels == 1].mean() if labels.any() else 1
        maturity = self._compute_maturity(hashes, rows, self._get_as_of())[:, target]
        positions = self._get_positions(hashes)
        return AdditiveSample(hashes, labels, weights, maturity, positions, rates[1] / rates[0])

    def _get_as_of(self) -> int:
        return self.cutoff.as_of if self.cutoff else 0

    def _get_positions(self, hashes: HashArray) -> Int64Array:
        if self._schema.position_field is None:
            return np.zeros(len(hashes), np.int64)
        return get_position_indices(
            self._schema, hashes[:, self._schema.slot_count :].view(np.float64)
        )

    def _compute_maturity(self, hashes: HashArray, rows: RowMetadata, as_of: int) -> Float64Array:
        """Return [row_count, target_count]. In a funnel, it is given the earlier stages."""
        maturity, ages = np.ones(rows["labels"].shape), compute_ages(rows["time"], as_of)
        for target, model in sorted(self._delays.items()):
            earlier = maturity[:, :target].prod(axis=1) if self.plan.funnel else 1.0
            total = model.compute_maturity(self._schema, hashes, ages)
            maturity[:, target] = np.minimum(total / np.maximum(earlier, 1e-9), 1)
        return maturity

    def _weight_chunk(
        self,
        chunk: slice,
        rows: RowMetadata,
        models: list[AdditiveModel],
        offsets: Float64Array,
        factors: Float64Array,
    ) -> RowMetadata:
        hashes = self.bucketizer.read_rows(chunk)
        positions, labels = self._get_positions(hashes), self._get_labels(rows)
        maturity = self._compute_maturity(hashes, rows, self._get_as_of())
        exposures, probabilities = maturity * factors[positions], np.zeros_like(maturity)
        for target, model in enumerate(models):
            mask = (exposures[:, target] != 1) | np.isnan(labels[:, target])
            probabilities[mask, target] = model.predict_probabilities(hashes[mask], positions[mask])
        negative_weights = compute_negative_weights(probabilities, exposures)
        negative_weights *= np.exp(offsets[positions])
        # An unreached stage has no loss. Its expected weight keeps metrics per impression unbiased.
        rates = np.minimum(probabilities * exposures, 1)
        weights = np.where(
            np.isnan(labels), rates + (1 - rates) * negative_weights, negative_weights
        )
        rows["corrections"] = np.where(labels == 1, 1, weights)
        if (mask := rows["revisited"]).any():
            rows["corrections"][mask] *= self._compute_new_fractions(
                hashes[mask], rows[mask], maturity[mask]
            )
        return rows

    def _compute_new_fractions(
        self, hashes: HashArray, rows: RowMetadata, maturity: Float64Array
    ) -> Float64Array:
        """Return the fraction of each label's weight that the parent version has not learned."""
        fractions = np.zeros_like(maturity)
        for target, parent in self._previous_delays.items():
            previous = self._compute_maturity(hashes, rows, parent.as_of)[:, target]
            is_new: BoolArray = rows["label_times"][:, target] > parent.as_of
            gained = 1 - np.minimum(previous / np.maximum(maturity[:, target], 1e-9), 1)
            fractions[:, target] = np.where(rows["labels"][:, target] == 1, is_new, gained)
        return fractions


def _describe_delays(label: str, model: DelayModel) -> str:
    fields = ", ".join(repr(effects.field) for effects in model.effects)
    cutoff = np.datetime_as_string(np.datetime64(model.as_of, "ms"), "s", "UTC")
    return f"{label!r} is corrected for its delay as of {cutoff}" + (
        f"; the delay depends on {fields}." if fields else "."
    )
