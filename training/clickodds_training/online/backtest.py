"""Progressive validation on a log: each interval is scored, and only then learned."""

import re
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from clickodds.arrays import Float32Array, Int64Array
from clickodds.errors import InputError
from clickodds.inference.predictor import Predictor
from clickodds.learning.corrections import compute_maturity
from clickodds.learning.events import FinalLabels, LabelEvents, compute_increments
from clickodds.learning.guard import RateAnomalyError
from clickodds.learning.learner import OnlineLearner
from clickodds.learning.state import LearnerOptions, TrainerFactory
from clickodds_training.evaluation.evaluator import EvaluationOptions, Evaluator, LabeledPredictions
from clickodds_training.evaluation.scoring import build_event_index
from clickodds_training.io.log_reader import LogReader
from clickodds_training.online.event_log import EncodedLog, read_delayed_label_times
from clickodds_training.online.trainer_factory import create_trainer

MAX_PERIOD_COUNT = 48
"""Consecutive intervals are merged for the plot."""


@dataclass(frozen=True)
class BacktestResult:
    probabilities: Float32Array
    """[row_count, target_count] in log order, each from before its interval was learned."""
    report: dict[str, Any]
    """What `clickodds backtest --json` prints."""


def parse_interval(text: str) -> float:
    """Return the seconds in a duration such as 15m."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([smhd])", text.strip().lower())
    seconds = float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400}[match[2]] if match else 0
    if seconds < 1:
        raise InputError(f"--interval: expected at least 1s, such as 15m, 1h or 1d; got {text!r}")
    return seconds


def _format_time(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="seconds")


class Backtest:
    def __init__(
        self,
        predictor: Predictor,
        log: LogReader,
        options: EvaluationOptions,
        time_column: str | None = None,
        trainer_factory: TrainerFactory | None = create_trainer,
    ) -> None:
        self._manifest, scorer = predictor.manifest, predictor.scorer
        evaluator = Evaluator(predictor, log, options)
        self._log = EncodedLog(scorer, log, time_column)
        self._frozen = evaluator.collect_target_predictions()
        self._event_index = build_event_index(scorer.history, log) if scorer.history else None
        self.learner = OnlineLearner(predictor.bundle, LearnerOptions(), trainer_factory)
        primary = self._frozen[self._manifest.label]
        unknown = np.full(len(primary.labels), np.nan, np.float32)
        self._labels = np.column_stack(
            [
                self._frozen[label].labels if label in self._frozen else unknown
                for label in self._manifest.labels
            ]
        )
        self._label_times = read_delayed_label_times(self._manifest, log, self._labels)
        self._weights = primary.log_weights / np.where(
            primary.labels == 0, primary.negative_rate, 1
        )

    def run_intervals(self, interval_seconds: float) -> BacktestResult:
        """Intervals are aligned to the epoch."""
        learner, interval_milliseconds = self.learner, max(round(1000 * interval_seconds), 1)
        order = np.argsort(self._log.times, kind="stable")
        numbers, offsets = np.unique(
            self._log.times[order] // interval_milliseconds, return_index=True
        )
        probabilities = np.empty(self._labels.shape, np.float32)
        starts, intervals = (numbers * interval_milliseconds).tolist(), np.split(order, offsets[1:])
        skipped, learning_seconds = [], 0.0
        for start, gap, offset, rows in zip(
            starts, np.diff(numbers, prepend=numbers[0] - 1), offsets, intervals, strict=True
        ):
            events, final = self._read_interval(rows, offset, start + interval_milliseconds)
            query = self._log.select_query(rows)
            probabilities[rows] = learner.predict_events(events, query, self._event_index)
            start_time = time.process_time()
            if reason := self._learn_interval(events, final, gap * interval_seconds):
                skipped.append({"start": _format_time(start), "reason": reason})
            learning_seconds += time.process_time() - start_time
        counting = self._manifest.reading.counting
        trained_time = (counting and counting.latest_time) or -np.inf
        return BacktestResult(
            probabilities,
            {
                "version": self._manifest.version,
                "interval_seconds": interval_seconds,
                "intervals": len(intervals),
                **self._compare_predictions(probabilities, starts, intervals),
                "skipped_intervals": skipped,
                "rejected_gradient_steps": learner.rejected_gradient_count,
                "gradient_steps": learner.trainer is not None,
                "learned_values": learner.table.learned_value_count,
                "rows_before_training_ended": int((self._log.times < trained_time).sum()),
                "learning_seconds": learning_seconds,
            },
        )

    def _read_interval(
        self, rows: Int64Array, offset: int, end_time: int
    ) -> tuple[LabelEvents, FinalLabels]:
        """A positive that occurs after `end_time` is hidden, and the maturity corrects for it."""
        labels, sequences = self._labels[rows], offset + np.arange(len(rows))
        if self._label_times is not None:
            labels[self._label_times[rows] >= end_time] = 0
        increments = compute_increments(labels, self._weights[rows, None])
        events = self._log.select_events(rows, sequences, increments)
        if self._label_times is not None:
            ages = (end_time - self._log.times[rows]) / 1000
            events = replace(events, maturity=compute_maturity(self._manifest, events.hashes, ages))
        return events, FinalLabels(sequences, labels)

    def _learn_interval(
        self, events: LabelEvents, final: FinalLabels, seconds: float
    ) -> str | None:
        """Return why the guard skipped the interval. Unlike a live learner, this one resumes."""
        try:
            is_accepted = self.learner.learn_events(events, final, seconds)
        except RateAnomalyError as error:
            return str(error)
        return None if is_accepted else "the update was worse on held-out rows"

    def _compare_predictions(
        self, probabilities: Float32Array, starts: list[int], intervals: list[Int64Array]
    ) -> dict[str, Any]:
        labels = self._manifest.labels
        pairs = {
            label: (frozen, replace(frozen, probabilities=probabilities[:, labels.index(label)]))
            for label, frozen in self._frozen.items()
        }
        targets = {label: _compare_rows(*pair, slice(None)) for label, pair in pairs.items()}
        step = -(-len(intervals) // MAX_PERIOD_COUNT)
        periods = [
            {"start": _format_time(starts[index])}
            | _compare_rows(*pairs[labels[0]], np.concatenate(intervals[index : index + step]))
            for index in range(0, len(intervals), step)
        ]
        report = {"label": labels[0], **targets[labels[0]], "periods": periods}
        return report | ({"targets": targets} if len(labels) > 1 else {})


def _compare_rows(
    frozen: LabeledPredictions, updated: LabeledPredictions, rows: Int64Array | slice
) -> dict[str, Any]:
    return {"frozen": frozen.compute_metrics(rows), "updated": updated.compute_metrics(rows)}
