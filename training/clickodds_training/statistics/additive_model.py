"""A logistic regression on the fields, which the corrections for delay and position rest on."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, minimize
from scipy.special import expit, logit

from clickodds.arrays import BoolArray, Float64Array, HashArray, Int64Array
from clickodds.artifacts.delay_model import find_hash_indices
from clickodds.schema.fields import Schema

_MIN_VALUE_COUNT, _EFFECT_PRECISION, _EXAMINATION_PRECISION = 3, 4.0, 4.0
_MAX_CROSSED_FIELDS, _MAX_CROSSES, _MAX_CROSS_ROWS = 16, 4, 50_000
_MIN_CROSS_Z_SCORE, _MIN_CROSS_VARIANCE_FRACTION = 6.0, 0.01


def list_scalar_slots(schema: Schema) -> dict[str, int]:
    """Map each field that has one value per row, except the position, to its slot."""
    return {
        field.name: slot
        for field, slot in zip(schema.fields, schema.slot_offsets, strict=False)
        if field.slots == 1 and field.kind != "vector" and not field.positions
    }


@dataclass(frozen=True)
class AdditiveSample:
    hashes: HashArray
    labels: Float64Array
    weights: Float64Array
    maturity: Float64Array
    positions: Int64Array
    """An index into the position effects. All 0 for a log without positions."""
    odds_ratio: float
    """The sampling rate of the positives, divided by that of the negatives."""


def _compute_group_means(indices: Int64Array, values: Float64Array) -> Float64Array:
    means: Float64Array = np.bincount(indices, values) / np.maximum(np.bincount(indices), 1)
    return means


def _combine_hashes(hashes: HashArray, slots: tuple[int, ...]) -> HashArray:
    combined: HashArray = hashes[:, slots].sum(axis=1)
    return combined


def _select_confounding_crosses(
    hashes: HashArray, slots: list[int], scores: Float64Array
) -> list[tuple[int, ...]]:
    """Return the pairs of slots that predict a row's position score beyond their own effects.

    A ranker that personalizes confounds the position with such pairs.
    """
    step = len(scores) // _MAX_CROSS_ROWS + 1
    hashes, residuals = hashes[::step], scores[::step] - scores[::step].mean()
    indices = {slot: np.unique(hashes[:, slot], return_inverse=True)[1] for slot in slots}
    slots = sorted(slots, key=lambda slot: indices[slot].max())[:_MAX_CROSSED_FIELDS]
    for slot in slots * 3:
        residuals = residuals - _compute_group_means(indices[slot], residuals)[indices[slot]]
    if residuals.var() < 1e-9:
        return []
    gains: dict[tuple[int, ...], float] = {}
    for pair in combinations(slots, 2):
        groups = np.unique(_combine_hashes(hashes, pair), return_inverse=True)[1]
        explained = (_compute_group_means(groups, residuals)[groups] ** 2).sum() / residuals.var()
        excess = explained - (group_count := groups.max() + 1)
        noise = _MIN_CROSS_Z_SCORE * np.sqrt(2 * group_count)
        if excess > max(noise, _MIN_CROSS_VARIANCE_FRACTION * len(residuals)):
            gains[pair] = excess
    return sorted(gains, key=lambda pair: -gains[pair])[:_MAX_CROSSES]


class AdditiveModel:
    """P(positive so far) = maturity * sigmoid(position effect + the effects of the values).

    Shrinking a rare value's effect toward zero would leave its quality to the position. It is
    therefore shrunk toward a fitted multiple of its mean position score (Mundlak, 1978).

    Attributes:
        position_effects: The logit of an average row at each position.
        examination: The fraction of a position's effect that multiplies the probability, as if
            the item were sometimes not seen. The rest is added to the logit.
        position_information: The Fisher information about each of them.
    """

    def __init__(
        self, schema: Schema, sample: AdditiveSample, position_precision: Float64Array
    ) -> None:
        """`position_precision` is the precision matrix of the prior on the position effects."""
        self._sample, self._position_precision = sample, position_precision
        position_count, slots = len(position_precision), list(list_scalar_slots(schema).values())
        rate = np.average(sample.labels, weights=sample.weights).clip(1e-6, 1 - 1e-6)
        exposures, positives = (
            np.bincount(sample.positions, sample.weights * values, position_count)
            for values in (1.0, sample.labels)
        )
        scores = np.log((positives + 5) / (exposures * rate + 5))[sample.positions]
        scores -= scores.mean()
        self._groups: list[tuple[int, ...]] = [(slot,) for slot in slots]
        if position_count > 1:
            self._groups += _select_confounding_crosses(sample.hashes, slots, scores)

        self._vocabularies: list[HashArray] = []
        self._mean_scores: list[Float64Array] = []
        self._offsets, columns = [position_count], [sample.positions]
        for group in self._groups:
            values = _combine_hashes(sample.hashes, group)
            distinct, counts = np.unique(values, return_counts=True)
            self._vocabularies.append(vocabulary := distinct[counts >= _MIN_VALUE_COUNT])
            indices = find_hash_indices(vocabulary, values)  # Rare values share the last effect.
            means = _compute_group_means(indices, scores)
            self._mean_scores.append(np.pad(means, (0, len(vocabulary) + 1 - len(means))))
            columns.append(self._offsets[-1] + indices)
            self._offsets.append(self._offsets[-1] + len(vocabulary) + 1)
        entries = np.column_stack(columns).astype(np.int32).ravel()
        row_starts = np.arange(0, len(entries) + 1, len(columns), dtype=np.int32)
        shape = (len(scores), self._offsets[-1])
        self._design = sparse.csr_array((np.ones(len(entries)), entries, row_starts), shape)
        information = self._design.T @ (sample.weights * rate * (1 - rate))
        diagonal = np.full(len(information), _EFFECT_PRECISION)
        diagonal[:position_count] = self._position_precision.diagonal() + 1
        self._scales = np.append((information + diagonal) ** -0.5, 0)
        self._parameters: Float64Array = np.zeros(len(information) + 1)
        self._parameters[:position_count] = logit(rate) - np.log(sample.odds_ratio)
        self.position_information: Float64Array = information[:position_count]
        self._reference_index = 0
        self._fit_parameters()

    @property
    def position_effects(self) -> Float64Array:
        return self._parameters[: self._offsets[0]]

    @property
    def examination(self) -> float:
        return float(self._parameters[-1])

    def fit_examination(self, reference_index: int) -> None:
        """Fit again with a free `examination`, which is relative to the reference position."""
        self._reference_index, self._parameters[-1], self._scales[-1] = reference_index, 0.5, 0.1
        self._fit_parameters()

    def _fit_parameters(self) -> None:
        initial, scales = self._parameters, self._scales

        def compute_scaled_objective(scaled: Float64Array) -> tuple[float, Float64Array]:
            loss, gradient = self._compute_objective(initial + scales * scaled)
            return loss, scales * gradient

        options = {"maxiter": 200, "gtol": 0.02, "ftol": 1e-10}
        limits = np.append(np.full(len(initial) - 1, np.inf), 5)  # `examination` is from 0 to 1.
        solution = minimize(
            compute_scaled_objective,
            0 * initial,
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(-limits, limits),
            options=options,
        )
        self._parameters = initial + scales * solution.x

    def _compute_objective(self, parameters: Float64Array) -> tuple[float, Float64Array]:
        sample, parameters, examination = self._sample, parameters[:-1], parameters[-1]
        differences = parameters[: self._offsets[0]] - parameters[self._reference_index]
        log_factors = (examination * differences)[sample.positions]
        examined = expit(self._design @ parameters - log_factors)
        observed = (examined * np.exp(log_factors) * sample.maturity).clip(1e-12, 1 - 1e-6)
        sampled = observed * sample.odds_ratio / (observed * (sample.odds_ratio - 1) + 1)
        likelihoods = np.where(sample.labels == 1, sampled, 1 - sampled)
        residuals = sample.weights * (sampled - sample.labels) / (1 - observed)
        penalties = [self._position_precision @ parameters[: self._offsets[0]]]
        for start, means in zip(self._offsets, self._mean_scores, strict=False):
            effects = parameters[start : start + len(means)]
            slope = means @ effects / (means @ means + 1 / _EFFECT_PRECISION)
            penalties.append(_EFFECT_PRECISION * (effects - slope * means))
        penalty = np.concatenate(penalties)
        loss = parameters @ penalty / 2 - sample.weights @ np.log(likelihoods + 1e-30)
        gradient = self._design.T @ (residuals * (1 - examined)) + penalty
        by_position = np.bincount(sample.positions, residuals * examined, len(differences))
        gradient[: len(differences)] += examination * by_position
        gradient[self._reference_index] -= examination * by_position.sum()
        loss += _EXAMINATION_PRECISION * (examination - 0.5) ** 2 / 2
        slope = by_position @ differences + _EXAMINATION_PRECISION * (examination - 0.5)
        return float(loss), np.append(gradient, slope)

    def predict_probabilities(self, hashes: HashArray, positions: Int64Array) -> Float64Array:
        """Return each row's probability in real traffic, if it is examined and mature."""
        differences = self.position_effects - self.position_effects[self._reference_index]
        logits = (self.position_effects - self.examination * differences)[positions]
        for group, vocabulary, start in zip(
            self._groups, self._vocabularies, self._offsets, strict=False
        ):
            indices = find_hash_indices(vocabulary, _combine_hashes(hashes, group))
            logits += self._parameters[start + indices]
        probabilities: Float64Array = expit(logits)
        return probabilities


def sample_rows(
    labels: Float64Array, rates: Float64Array, random: np.random.Generator
) -> BoolArray:
    """Keep each row with the rate of its label. NaN is unknown, and never kept."""
    mask: BoolArray = random.random(len(labels)) < np.where(labels == 1, rates[1], rates[0])
    return mask & ~np.isnan(labels)
