"""Fitting a `DelayModel` to the delays of the positives that have arrived.

A recent impression shows only a short delay. Conditioning each delay on being at most its row's
age removes that bias, and makes the likelihood one binomial per time bin (Lynden-Bell, 1971).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from clickodds.arrays import Float64Array, HashArray, Int64Array
from clickodds.artifacts.delay_model import (
    DelayEffects,
    DelayModel,
    compute_cumulative_probabilities,
    find_hash_indices,
)
from clickodds.errors import InputError
from clickodds.schema.fields import Schema
from clickodds_training.io.label_times import LabelCutoff
from clickodds_training.statistics.additive_model import list_scalar_slots

MIN_POSITIVES, MAX_POSITIVES = 10, 60_000
MAX_FIELDS, MAX_VALUES_PER_FIELD = 3, 500
MAX_EXTRAPOLATED_FRACTION = 0.15
"""The limit on the fraction of positives whose delay is longer than the log can show."""
_EDGE_QUANTILES = (0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99, 1.0)
_MIN_HORIZON_POSITIVES, _TAIL_BIN_COUNT = 50, 6
# A value's effects have a Gaussian prior. Its covariance starts at one of these scales and is then
# learned, so a young campaign continues like the older ones whose first days it resembles.
_PRIOR_SCALES, _CORRELATION_BINS, _PRIOR_VALUES = (0.15, 0.4, 0.8, 1.5), 8.0, 3
_MIN_LOG_EVIDENCE, _NEWTON_STEPS, _PSEUDO_COUNT = 6.0, 12, 1e-3


@dataclass(frozen=True)
class ObservedDelays:
    """The positives that have a label time."""

    hashes: HashArray
    delays: Float64Array
    ages: Float64Array
    weights: Float64Array

    @property
    def horizon(self) -> float:
        """The longest delay that enough of the positives were old enough to show."""
        fraction = np.clip(_MIN_HORIZON_POSITIVES / len(self.ages), 0.1, 0.5)
        return float(np.quantile(self.ages, 1 - fraction, method="lower"))


@dataclass(frozen=True)
class _FieldTerm:
    name: str
    hashes: HashArray
    membership: sparse.csr_array
    """[value_count, row_count]"""
    prior: Float64Array
    """The covariance of a value's effects that is assumed before `covariance` is learned."""
    covariance: Float64Array
    effects: Float64Array


class _HazardFitter:
    def __init__(self, observed: ObservedDelays, edges: Float64Array) -> None:
        self._observed = observed
        bins, indices = np.searchsorted(edges, observed.delays)[:, None], np.arange(1, len(edges))
        weights = observed.weights[:, None] / observed.weights.mean()
        self._at_risk = weights * ((bins <= indices) & (observed.ages[:, None] >= edges[1:]))
        self._events = self._at_risk * (bins == indices)
        rates = (self._events.sum(0) + _PSEUDO_COUNT) / (self._at_risk.sum(0) + 2 * _PSEUDO_COUNT)
        self.logits: Float64Array = logit(rates)
        self.terms: list[_FieldTerm] = []
        self._correlations = np.exp(-abs(indices - indices[:, None]) / _CORRELATION_BINS)

    def select_fields(self, slots: dict[str, int]) -> None:
        """Add fields greedily, while one raises the marginal likelihood."""
        candidates = [self._create_term(name, slot) for name, slot in slots.items()]
        candidates = [term for term in candidates if len(term.hashes) > 1]
        while candidates and len(self.terms) < MAX_FIELDS:
            derivatives = self._compute_derivatives()
            scores = np.array([self._compute_evidence(term, *derivatives) for term in candidates])
            if scores.max() < _MIN_LOG_EVIDENCE:
                return
            index, scale_index = divmod(int(scores.argmax()), len(_PRIOR_SCALES))
            covariance = self._correlations * _PRIOR_SCALES[scale_index] ** 2
            self.terms.append(
                replace(candidates.pop(index), prior=covariance, covariance=covariance.copy())
            )
            for term in self.terms * _NEWTON_STEPS:
                self._update_term(term)

    def _create_term(self, name: str, slot: int) -> _FieldTerm:
        values = self._observed.hashes[:, slot]
        distinct, counts = np.unique(values, return_counts=True)
        order = np.argsort(-counts, kind="stable")[:MAX_VALUES_PER_FIELD]
        hashes = np.sort(distinct[order[counts[order] >= MIN_POSITIVES]])
        coordinates = (find_hash_indices(hashes, values), np.arange(len(values)))
        shape = (len(hashes) + 1, len(values))
        membership = sparse.csr_array((np.ones(len(values)), coordinates), shape)[:-1]
        effects = np.zeros((len(hashes), len(self.logits)))
        return _FieldTerm(name, hashes, membership, self._correlations, self._correlations, effects)

    def _compute_derivatives(self) -> tuple[Float64Array, Float64Array]:
        rates = expit(self.logits + sum(term.membership.T @ term.effects for term in self.terms))
        return self._events - self._at_risk * rates, self._at_risk * rates * (1 - rates)

    def _compute_evidence(
        self, term: _FieldTerm, residuals: Float64Array, curvatures: Float64Array
    ) -> list[float]:
        """Return the Laplace approximation of the gain in log evidence, for each prior scale."""
        gradients, diagonals = term.membership @ residuals, term.membership @ curvatures
        gains = []
        for scale in _PRIOR_SCALES:
            precision = np.linalg.inv(self._correlations) / scale**2
            hessians = precision + diagonals[:, None] * np.eye(len(precision))
            fit = (gradients * np.linalg.solve(hessians, gradients[..., None])[..., 0]).sum()
            complexity = (np.linalg.slogdet(hessians)[1] - np.linalg.slogdet(precision)[1]).sum()
            gains.append(float(fit - complexity) / 2)
        return gains

    def _update_term(self, term: _FieldTerm) -> None:
        residuals, curvatures = self._compute_derivatives()
        precision, diagonals = np.linalg.inv(term.covariance), term.membership @ curvatures
        gradients = term.membership @ residuals - term.effects @ precision
        posteriors = np.linalg.inv(precision + diagonals[:, None] * np.eye(len(self.logits)))
        term.effects[:] += (posteriors @ gradients[..., None])[..., 0].clip(-1, 1)
        # The effects have a mean of zero at the optimum, and alternating steps reach it slowly.
        self.logits += (mean := term.effects.mean(axis=0))
        term.effects[:] -= mean
        scatter = term.effects.T @ term.effects + posteriors.sum(axis=0)
        term.covariance[:] = (scatter + _PRIOR_VALUES * term.prior) / (
            len(posteriors) + _PRIOR_VALUES
        )
        residuals, curvatures = self._compute_derivatives()
        self.logits += (residuals.sum(0) / (curvatures.sum(0) + 1)).clip(-1, 1)


def _extrapolate_tail(
    edges: Float64Array, logits: Float64Array, window: float | None, positive_count: int
) -> tuple[Float64Array, Float64Array]:
    """Continue the decay of the last two quarters. Return edges, and the mass up to each."""
    horizon = edges[-1]
    cumulative = compute_cumulative_probabilities(logits[None])[0]
    earlier, later = np.diff(np.interp(np.array([2, 3, 4]) * horizon / 4, edges, cumulative))
    prior = 2 / positive_count  # Few positives are no evidence of a fast decay.
    decay = min((later + prior) / (earlier + prior), 0.999)
    tail_edges = np.geomspace(horizon, window or 4 * horizon, _TAIL_BIN_COUNT + 1)[1:]
    quarter_counts = 4 * (tail_edges / horizon - 1)
    return tail_edges, 1 + later * decay * (1 - decay**quarter_counts) / (1 - decay)


def fit_delay_model(
    schema: Schema, observed: ObservedDelays, column: str, cutoff: LabelCutoff
) -> DelayModel:
    """Raise `InputError` if the positives are too few or too recent to show the distribution."""
    if len(observed.delays) < MIN_POSITIVES or observed.horizon <= 0:
        raise InputError(
            f"--label-time: {column!r} has {len(observed.delays)} times before the cutoff, and "
            f"fitting the delays needs {MIN_POSITIVES}, of impressions before the cutoff"
        )
    horizon = min(observed.horizon, cutoff.window or np.inf)
    visible = observed.delays.clip(0, horizon)
    quantiles = np.quantile(visible, _EDGE_QUANTILES, method="lower")
    edges = np.union1d(quantiles, np.array([2, 3, 4]) * horizon / 4)
    fitter = _HazardFitter(observed, edges)
    pooled_logits, logits = fitter.logits.copy(), fitter.logits
    fitter.select_fields(list_scalar_slots(schema))
    if horizon < (cutoff.window or np.inf):
        old_count = int((observed.ages >= horizon).sum())
        tail_edges, masses = _extrapolate_tail(edges, pooled_logits, cutoff.window, old_count)
        if (fraction := 1 - 1 / masses[-1]) > MAX_EXTRAPOLATED_FRACTION:
            raise InputError(
                f"--label-time: the log shows delays of up to {horizon / 3600:,.3g} hours, and "
                f"about {fraction:.0%} of the positives in {column!r} would come later; use a "
                "longer log, or set --label-window to at most that duration"
            )
        if fraction > 1e-3:
            rates = np.diff(masses, prepend=1) / masses
            edges, logits = np.r_[edges, tail_edges], np.r_[logits, logit(rates.clip(1e-9))]
    columns = np.minimum(np.arange(len(logits)), len(fitter.logits) - 1)
    return DelayModel(
        column=column,
        window=cutoff.window,
        as_of=cutoff.as_of,
        edges=tuple(edges.tolist()),
        logits=tuple(logits.round(4).tolist()),
        effects=tuple(_describe_term(term, columns) for term in fitter.terms),
    )


def _describe_term(term: _FieldTerm, columns: Int64Array) -> DelayEffects:
    logits = tuple(map(tuple, term.effects[:, columns].round(2).tolist()))
    return DelayEffects(field=term.name, hashes=tuple(term.hashes.tolist()), logits=logits)
