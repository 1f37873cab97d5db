"""Selecting the smoothing, the time decay and the feature crosses on validation rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from clickodds.arrays import Float32Array, HashArray, Int64Array
from clickodds.features.counts import get_group_offsets
from clickodds.features.crosses import CrossHasher
from clickodds.schema.fields import Cross, Schema
from clickodds_training.statistics.counting import (
    CountTable,
    HoldoutCounter,
    Observations,
    compute_prior_counts,
)
from clickodds_training.statistics.probe import FEATURES_PER_GROUP, LogisticProbe, compute_features

SMOOTHING_GRID = (1.0, 0.25, 4.0)
HALF_LIFE_FRACTIONS = (1 / 2, 1 / 8)
"""Candidate half-lives as fractions of the log's duration, besides no decay."""
MAX_CROSS_ORDER = 5
# A change must lower the summed log loss by this much, so that noise selects nothing. A cross is
# the best of many candidates, so it must also exceed the log of their number.
MIN_LOSS_DECREASE = 3.0

_CROSS_SMOOTHING_FACTOR = 3
_MAX_CROSSED_FIELDS = 48
_MAX_PROBE_TRAIN_ROWS = 50_000
_CROSSES_PER_ROUND, _BEAM_WIDTH, _EARLY_STOPPING_ROUNDS = 2, 32, 3
_CANDIDATE_CHUNK_SIZE = 48


@dataclass(frozen=True)
class StatisticsSelection:
    smoothing: float
    half_life: float | None
    """Seconds, or None for no decay."""
    crosses: tuple[Cross, ...]


class StatisticsSelector:
    def __init__(
        self,
        schema: Schema,
        encoded: HashArray,
        rows: Observations,
        train_count: int,
        half_lives: Sequence[float | None] = (),
        max_crossed_fields: int = _MAX_CROSSED_FIELDS,
    ) -> None:
        """`rows` has one target. The first `train_count` are training rows, the others validation.

        Args:
            half_lives: The candidates. By default, they follow from the log's duration.
        """
        self._half_lives, self._max_crossed_fields = half_lives, max_crossed_fields
        self._schema, self._encoded, self._rows = schema, encoded, rows
        self._train_count = train_count
        totals = rows.compute_increments(None).sum(axis=0) + 1e-3
        self._positive_rates = totals[1] / totals.sum(axis=0)
        # All rows are counted, but a subset is enough to fit the probe's few coefficients.
        self._skipped_count = max(train_count - _MAX_PROBE_TRAIN_ROWS, 0)

    def select(self, named_crosses: Sequence[Cross], max_crosses: int) -> StatisticsSelection:
        """`named_crosses` are always kept. Others are added up to `max_crosses` in total."""
        # The products are small, and BLAS threads that spin on a busy machine slow them tenfold.
        with threadpool_limits(1, "blas"):
            return self._select(named_crosses, max_crosses)

    def _select(self, named_crosses: Sequence[Cross], max_crosses: int) -> StatisticsSelection:
        field_hashes = self._encoded[:, : self._schema.slot_count]
        offsets = get_group_offsets(self._schema, ())
        best_loss = np.inf
        for half_life in self._half_lives or self._list_half_lives():
            counter = HoldoutCounter(self._rows, self._train_count, half_life)
            counts = self._count_hashes(counter, field_hashes, offsets)
            for smoothing in SMOOTHING_GRID:
                probe, features = self._create_probe(), self._compute_features(counts, smoothing)
                if (loss := probe.add_features(features)) < best_loss - MIN_LOSS_DECREASE:
                    best_loss, best = loss, (probe, counter, smoothing, half_life)
                    spreads = features[:, ::FEATURES_PER_GROUP].std(axis=0)
        self._probe, self._counter, self._smoothing, half_life = best
        # A cross is smoothed toward its row's prediction, so it scores only for new information.
        rates = np.clip(self._probe.predict_probabilities(), 1e-4, 1 - 1e-4)[:, None]
        prior_total = compute_prior_counts(self._positive_rates, self._smoothing).sum()
        self._cross_priors = np.stack([1 - rates, rates]) * prior_total * _CROSS_SMOOTHING_FACTOR
        crosses = list(named_crosses)
        if crosses:
            best_loss = self._probe.add_features(self._compute_cross_features(crosses))
        crosses += self._search_crosses(
            self._list_crossable_fields(spreads), crosses, best_loss, max_crosses - len(crosses)
        )
        return StatisticsSelection(self._smoothing, half_life, tuple(crosses))

    def _search_crosses(
        self, field_names: list[str], existing: list[Cross], loss: float, max_count: int
    ) -> list[Cross]:
        """Forward selection from all pairs. Each selected cross adds its one-field extensions."""
        selected: list[Cross] = []
        best_count, best_loss = 0, loss
        visited = {frozenset(cross) for cross in existing}
        beam: dict[Cross, Float32Array] = {}
        numbers = [
            field.name
            for field in self._schema.fields
            if field.kind == "number" and field.dimension
        ]
        proposals: list[Cross] = [*combinations(numbers, 1), *combinations(field_names, 2)]
        penalty = MIN_LOSS_DECREASE + np.log(len(proposals) + 1)
        while len(selected) < min(
            max_count, best_count + _EARLY_STOPPING_ROUNDS * _CROSSES_PER_ROUND
        ):
            unvisited = [c for c in dict.fromkeys(proposals) if frozenset(c) not in visited]
            visited.update(map(frozenset, unvisited))
            beam = self._update_beam(beam, unvisited)
            if not beam:
                break
            proposals = []
            for _ in range(min(_CROSSES_PER_ROUND, max_count - len(selected), len(beam))):
                if proposals:  # Rank again: the runner-up often duplicates the last selection.
                    beam = self._update_beam(beam, [])
                selected.append(cross := next(iter(beam)))
                loss = self._probe.add_features(beam.pop(cross)) + penalty * len(selected)
                if loss < best_loss:
                    best_count, best_loss = len(selected), loss
                proposals += [cross, *self._extend_cross(cross, field_names)]
        return selected[:best_count]

    def _update_beam(
        self, beam: dict[Cross, Float32Array], proposals: list[Cross]
    ) -> dict[Cross, Float32Array]:
        """Return the best of `beam` and `proposals` with their features, by decreasing gain."""
        ranked: list[tuple[float, Cross, Float32Array]] = []
        for crosses, features in self._iterate_candidates(beam, proposals):
            gains = self._probe.estimate_gains(features).tolist()
            ranked += zip(gains, crosses, np.hsplit(features, len(crosses)), strict=True)
            # Of equivalent crosses, prefer the one with the fewest fields.
            ranked.sort(key=lambda item: -item[0] * 0.99 ** len(item[1]))
            ranked = [(gain, cross, view.copy()) for gain, cross, view in ranked[:_BEAM_WIDTH]]
        return {cross: features for _, cross, features in ranked}

    def _iterate_candidates(
        self, beam: dict[Cross, Float32Array], proposals: list[Cross]
    ) -> Iterator[tuple[list[Cross], Float32Array]]:
        if beam:
            yield list(beam), np.hstack(list(beam.values()))
        for start in range(0, len(proposals), _CANDIDATE_CHUNK_SIZE):
            crosses = proposals[start : start + _CANDIDATE_CHUNK_SIZE]
            yield crosses, self._compute_cross_features(crosses)

    @staticmethod
    def _extend_cross(cross: Cross, field_names: list[str]) -> list[Cross]:
        if not 1 < len(cross) < MAX_CROSS_ORDER:
            return []
        return [
            tuple(name for name in field_names if name in cross or name == added)
            for added in field_names
            if added not in cross
        ]

    def _list_half_lives(self) -> list[float | None]:
        ages = self._rows.ages
        duration = 0.0 if ages is None else float(np.quantile(ages, 0.99))
        return [None, *(duration * fraction for fraction in HALF_LIFE_FRACTIONS if duration)]

    def _list_crossable_fields(self, log_odds_spreads: Float32Array) -> list[str]:
        fields = self._schema.fields
        indices = [
            i
            for i in np.argsort(-log_odds_spreads)
            if fields[i].kind not in ("text", "vector") and not fields[i].positions
        ]
        return [fields[index].name for index in sorted(indices[: self._max_crossed_fields])]

    def _create_probe(self) -> LogisticProbe:
        rows = self._rows.select(slice(self._skipped_count, None))
        labels = rows.labels[:, 0]
        weights = np.where(
            np.isnan(labels), np.float32(0), rows.target_weights[:, 0] / rows.weights.mean()
        )
        return LogisticProbe(
            np.nan_to_num(labels), weights, self._train_count - self._skipped_count
        )

    def _compute_cross_features(self, crosses: list[Cross]) -> Float32Array:
        hashes = CrossHasher(self._schema, crosses).expand_rows(self._encoded)[0]
        offsets = np.arange(len(crosses) + 1)
        counts = self._count_hashes(self._counter, hashes[:, self._schema.slot_count :], offsets)
        return compute_features(counts, self._cross_priors)

    def _count_hashes(
        self, counter: HoldoutCounter, hashes: HashArray, group_offsets: Int64Array
    ) -> Float32Array:
        ids, id_count = np.empty(hashes.shape, np.int32), 1
        for start, end in pairwise(group_offsets):
            group = hashes[:, start:end]
            encoded = pa.array(group.ravel()).dictionary_encode()
            indices = encoded.indices.to_numpy().reshape(group.shape)
            ids[:, start:end] = np.where(group, indices + id_count, 0)
            id_count += len(encoded.dictionary)
        table = CountTable(np.zeros((id_count, 2, 1)), first_value_id=1)
        return counter.compute_counts(table, ids, group_offsets)[self._skipped_count :, :, :, 0]

    def _compute_features(self, counts: Float32Array, smoothing: float) -> Float32Array:
        return compute_features(counts, compute_prior_counts(self._positive_rates, smoothing)[:, 0])
