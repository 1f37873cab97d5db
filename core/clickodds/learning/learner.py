"""The online learner, which `backtest` and `learn` share."""

from dataclasses import astuple, replace

import numpy as np

from clickodds.arrays import BoolArray, Float32Array, Float64Array, IdArray
from clickodds.artifacts.bundle import NETWORK_FILE, RANKING_FILE, Bundle
from clickodds.errors import InputError
from clickodds.features.counts import get_group_offsets, pool_counts
from clickodds.history.event_index import EventIndex
from clickodds.history.events import HistoryQuery
from clickodds.inference.batches import FeatureBatch
from clickodds.inference.onnx_session import COUNTS_INPUT
from clickodds.inference.scorer import Scorer
from clickodds.learning.calibration import Calibrator, build_calibration_metadata, set_logit_shifts
from clickodds.learning.corrections import correct_counts, correct_per_impression, correct_per_stage
from clickodds.learning.delta_writer import ModelUpdate
from clickodds.learning.events import FinalLabels, LabelEvents
from clickodds.learning.guard import (
    MAX_Z_SCORE,
    RateAnomalyError,
    RateWindow,
    is_significantly_worse,
)
from clickodds.learning.sample import GradientSample
from clickodds.learning.state import LearnerOptions, LearnerState, TrainerFactory
from clickodds.learning.table import OnlineTable

HOLDOUT_FRACTION, MAX_HOLDOUT_ROWS = 1 / 8, 2048
# Rejecting a gradient step loses no event, so it takes less evidence than rejecting counts.
MAX_GRADIENT_Z_SCORE = 2.0
NETWORK_INTERVAL_SECONDS, MIN_NETWORK_ROWS = 10, 64
"""A new network makes a delta large, and every worker must load it."""
_DELAY_MEMORY_POSITIVES = 10_000


class OnlineLearner:
    """Counts every event. Gradient steps and calibration use a sample with final labels."""

    def __init__(
        self, bundle: Bundle, options: LearnerOptions, create_trainer: TrainerFactory | None = None
    ) -> None:
        self._manifest = manifest = bundle.manifest
        if manifest.history_length and not manifest.table.count_columns:
            raise InputError(
                f"version {manifest.version} is a history model without count statistics, which "
                "cannot learn online; retrain it with statistics = true"
            )
        self._options, self.scorer = options, Scorer(bundle)
        self.state = state = LearnerState.from_manifest(manifest)
        self.table = OnlineTable(
            bundle, self.scorer.oov_ids, state.trained_row_count, options.max_learned_values
        )
        self.rejected_gradient_count = 0
        self.skipped_labels: list[str] = []
        """Why secondary targets were not learned in the last update."""
        # Events have no histories, so their predictions suit only a comparison of counts.
        history = self.scorer.history
        self._empty_history = history.build_event_index([]) if history else None
        self.trainer = create_trainer(bundle) if create_trainer and not history else None
        self._calibrator = Calibrator(len(manifest.labels), manifest.funnel)
        row_bytes = 8 * (manifest.inputs.row_width + len(manifest.inputs.crosses) + 2)
        self._sample = GradientSample(
            row_bytes * (1 + len(manifest.labels)), options.label_window_seconds
        )
        self._graphs = {
            name: (bundle.path / name).read_bytes()
            for name in (NETWORK_FILE, RANKING_FILE)
            if name in manifest.files
        }
        self._changed_files: dict[str, bytes] = {}
        self._initial_shifts = np.array(state.shifts)
        self._network_time, self._rows_since_network = state.clock_seconds, 0

    def predict_events(
        self,
        events: LabelEvents,
        query: HistoryQuery | None = None,
        event_index: EventIndex | None = None,
    ) -> Float32Array:
        """Return [row_count, target_count] probabilities. Histories are empty by default."""
        ids, table = self.table.lookup_ids(events.hashes), self.table.get_read_only_rows()
        if events.counts is not None:
            inputs = self.scorer.build_inputs(table, ids, dense=events.dense)
            inputs.tensors[COUNTS_INPUT], inputs.ids = events.counts, None
            return self.scorer.forward(inputs).by_target
        if query is None and self._empty_history is not None:
            query = HistoryQuery(np.zeros(len(ids), np.uint64), np.zeros(len(ids), np.int64))
            event_index = self._empty_history
        features = FeatureBatch(ids, query, events.dense)
        return self.scorer.predict(table, features, event_index).by_target

    def learn_events(self, events: LabelEvents, final: FinalLabels, elapsed_seconds: float) -> bool:
        """Return False if the update is rejected, because it is worse on held-out events.

        Raises:
            RateAnomalyError: The state is unchanged.
        """
        state, draws = self.state, events.draw_uniform()
        is_holdout = draws < min(HOLDOUT_FRACTION, MAX_HOLDOUT_ROWS / max(len(events), 1))
        is_learned = self._check_rates(events, draws)
        increments = correct_counts(events, self._manifest) * is_learned
        events = replace(events, increments=events.increments * is_learned)
        holdout = events.select(is_holdout)
        holdout = replace(holdout, increments=correct_per_impression(holdout))
        baseline = self.predict_events(holdout)
        start_time, state.clock_seconds = state.clock_seconds, state.clock_seconds + elapsed_seconds
        ids = self.table.admit_values(events.hashes, state.clock_seconds)
        sampled = self._select_sample(events, ids, draws, elapsed_seconds)
        previous_rows = self.table.add_counts(ids, increments * ~is_holdout[:, None, None])
        counted = self.predict_events(holdout) if len(previous_rows[0]) else baseline
        if is_significantly_worse(counted, baseline, holdout.increments, MAX_Z_SCORE):
            self.table.write_rows(*previous_rows)
            return False
        if self._empty_history is None:
            self._sample.add_rows(sampled)
            self._sample.assign_labels(final)
            if rows := self._sample.take_labeled_rows(holdout.sequences):
                self._train_rows(self._correct_for_delay(rows), holdout, counted)
        self.table.add_counts(ids[is_holdout], increments[is_holdout])
        if (counting := self._manifest.reading.counting) and counting.half_life:
            self.table.decay_counts(start_time, state.clock_seconds, counting.half_life)
        state.impression_count += events.increments[:, :, 0].sum()
        state.positive_count += events.increments[:, 1, 0].sum()
        return True

    def record_delays(self, timely_counts: Float64Array, late_counts: Float64Array) -> None:
        """Count each target's positives that arrived within and after the label window."""
        state, decay = self.state, np.exp(-(timely_counts + late_counts) / _DELAY_MEMORY_POSITIVES)
        state.timely_positives = (decay * state.timely_positives + timely_counts).tolist()
        state.late_positives = (decay * state.late_positives + late_counts).tolist()

    def take_update(self) -> ModelUpdate:
        """Return everything that changed since the previous call."""
        files, self._changed_files = self._changed_files, {}
        changes = (self.state.shifts - self._initial_shifts).tolist()
        metadata = build_calibration_metadata(self._manifest, changes)
        return ModelUpdate(self.table.take_delta(), self.state.model_dump_json(), files, metadata)

    def _correct_for_delay(self, rows: LabelEvents) -> LabelEvents:
        """Final labels lack the late positives, so negatives get proportionally less weight."""
        timely_counts = np.array(self.state.timely_positives) + 1
        increments = correct_per_stage(rows, self._manifest.funnel).copy()
        increments[:, 0] *= timely_counts / (timely_counts + self.state.late_positives)
        return replace(rows, increments=increments)

    def _check_rates(self, events: LabelEvents, draws: Float64Array) -> BoolArray:
        """Return the mask of the targets whose rate is plausible."""
        weights, labels = correct_per_impression(events).sum(axis=1), self._manifest.labels
        impressions, indices = weights.sum(axis=0), _sample_rows(events, draws, MAX_HOLDOUT_ROWS)
        expected = (self.predict_events(events.select(indices)) * weights[indices]).sum(axis=0)
        expected *= impressions / np.maximum(weights[indices].sum(axis=0), 1e-30)
        totals = impressions, expected, events.increments[:, 1].sum(axis=0)
        window = RateWindow(*np.array(self.state.rate_totals)).add_totals(*totals)
        is_low, is_high = window.find_anomalies(self._options.max_rate_ratio)
        if (is_anomalous := is_low | is_high)[0]:
            raise RateAnomalyError(window.describe_anomaly(0, labels[0]), bool(is_low[0]))
        self.state.rate_totals = np.array(astuple(window)).tolist()
        skipped_indices = np.flatnonzero(is_anomalous).tolist()
        self.skipped_labels = [window.describe_anomaly(i, labels[i]) for i in skipped_indices]
        return ~is_anomalous

    def _select_sample(
        self, events: LabelEvents, ids: IdArray, draws: Float64Array, elapsed_seconds: float
    ) -> LabelEvents:
        # The complement of the draws keeps a small sample apart from the holdout rows.
        is_selected = _sample_rows(events, 1 - draws, self._sample.get_row_limit(elapsed_seconds))
        rows, manifest = events.select(is_selected), self._manifest
        if not manifest.table.count_columns:
            return rows
        table, offsets = self.table.get_read_only_rows(), get_group_offsets(manifest.inputs)
        counts = pool_counts(table, ids[is_selected], offsets, len(manifest.labels))
        return replace(rows, counts=counts)

    def _train_rows(self, rows: LabelEvents, holdout: LabelEvents, baseline: Float32Array) -> None:
        state, table, trainer = self.state, self.table, self.trainer
        self._calibrator.add_rows(self.predict_events(rows), rows.increments)
        self._rows_since_network += len(rows)
        update_network = self._rows_since_network >= MIN_NETWORK_ROWS and (
            state.clock_seconds - self._network_time >= NETWORK_INTERVAL_SECONDS
            or self._calibrator.has_significant_error()
        )
        previous_scorer, files, shifts = self.scorer, self._graphs, np.array(state.shifts)
        ids = table.lookup_ids(rows.hashes)
        touched_ids = np.unique(ids[:, : self._manifest.inputs.slot_count] if trainer else ids[:0])
        touched_ids = touched_ids[touched_ids > 0]
        previous_rows = table.rows[touched_ids]
        if update_network:
            self._network_time, self._rows_since_network = state.clock_seconds, 0
            shifts = self._calibrator.take_step(shifts)
            files = {name: set_logit_shifts(graph, shifts) for name, graph in files.items()}
        if trainer:
            trainer.train_rows(table.rows, ids, rows, shifts, update_network)
            table.write_rows(touched_ids, table.rows[touched_ids])
            files = trainer.export_network(files[NETWORK_FILE]) if update_network else files
        if update_network:
            self.scorer = self.scorer.with_network(files[NETWORK_FILE])
        is_accepted = bool(np.isfinite(table.rows[touched_ids]).all()) and not (
            is_significantly_worse(
                self.predict_events(holdout), baseline, holdout.increments, MAX_GRADIENT_Z_SCORE
            )
        )
        if not is_accepted:
            table.write_rows(touched_ids, previous_rows)
            self.scorer = previous_scorer
            self.rejected_gradient_count += 1
        elif update_network:
            self._changed_files, state.shifts = files, shifts.tolist()
            self._graphs = {name: files[name] for name in self._graphs if name in files}
        if trainer and update_network:
            trainer.commit_network(is_accepted)


def _sample_rows(events: LabelEvents, draws: Float64Array, max_count: int) -> BoolArray:
    """Select about `max_count` of the impressions, or all of them."""
    is_impression = events.weights.any(axis=1)
    is_selected: BoolArray = is_impression & (draws * np.count_nonzero(is_impression) <= max_count)
    return is_selected
