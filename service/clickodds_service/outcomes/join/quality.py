"""Live quality over a sliding window, from histograms of the served log-odds."""

import numpy as np

from clickodds.arrays import BoolArray, Float64Array
from clickodds.artifacts.versions import get_metrics_label
from clickodds_service.outcomes.messages import JoinEntry, Stage, compute_label_id
from clickodds_service.outcomes.rows.tables import split_by_layout
from clickodds_service.outcomes.status import CalibrationBin, TargetQuality

_MAX_LOGIT = 20.7  # As in `evaluate`, a wrong prediction of exactly 0 or 1 has a finite loss.
_BIN_COUNT = 4096  # Rows in one bin tie in the AUC. Their odds differ by at most 1%.
_INTERVAL_COUNT = 12
_CALIBRATION_BIN_COUNT = 10


def _build_histogram(
    probabilities: Float64Array, is_positive: BoolArray, is_late: BoolArray
) -> Float64Array:
    """Return [4, _BIN_COUNT]: rows, positives, predicted positives and loss.

    A late positive corrects a row that has been counted as negative.
    """
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities) - np.log1p(-probabilities)
    logits = logits.clip(-_MAX_LOGIT, _MAX_LOGIT)
    bins = np.rint((logits / _MAX_LOGIT + 1) / 2 * (_BIN_COUNT - 1)).astype(np.int64)
    is_new = ~is_late
    losses = is_new * np.logaddexp(0, logits) - is_positive * logits
    weights = (is_new, is_positive, is_new * probabilities, losses)
    return np.stack([np.bincount(bins, each, _BIN_COUNT) for each in weights], dtype=np.float64)


def _summarize_histogram(version: str, target: str, histogram: Float64Array) -> TargetQuality:
    rows, positives, predicted, losses = histogram
    negatives = rows - positives
    pair_count = positives.sum() * negatives.sum()
    ordered_pair_count = positives @ (np.cumsum(negatives) - negatives / 2)
    deciles = ((np.cumsum(rows) - rows) * _CALIBRATION_BIN_COUNT // rows.sum()).astype(np.int64)
    decile_sums = zip(*(np.bincount(deciles, each) for each in histogram[:3]), strict=True)
    return TargetQuality(
        version=version,
        target=target,
        rows=round(rows.sum()),
        positives=round(positives.sum()),
        predicted_positives=predicted.sum(),
        log_loss=losses.sum() / rows.sum(),
        auc=ordered_pair_count / pair_count if pair_count else None,
        predicted_over_observed=predicted.sum() / positives.sum() if positives.any() else None,
        calibration=[
            CalibrationBin(rows=round(count), predicted=expected / count, observed=actual / count)
            for count, actual, expected in decile_sums
            if count
        ],
    )


class QualityWindow:
    """Counts only mature rows: an early positive without its negatives would bias every metric."""

    def __init__(self, window_seconds: float, label_window_seconds: float) -> None:
        self._interval_seconds = window_seconds / _INTERVAL_COUNT
        self._max_age_seconds = window_seconds + label_window_seconds
        self._histograms: dict[tuple[str, str, int], Float64Array] = {}
        """By version label, target and interval of the time shown."""
        self._first_sequence = np.iinfo(np.int64).max

    def add_entry(self, entry: JoinEntry) -> None:
        sequences, stages = entry.events["sequence"], entry.events["stage"]
        is_mature = stages == Stage.MATURE
        self._first_sequence = sequences[is_mature].min(initial=self._first_sequence)
        # After a restart, a late positive may belong to a row that is no longer in the stream.
        is_late = (stages == Stage.LATE_POSITIVE) & (sequences >= self._first_sequence)
        if not (is_selected := is_mature | is_late).any():
            return
        intervals = (entry.events["shown_time"] // self._interval_seconds).astype(np.int64)
        for reader in split_by_layout(entry.block):
            probabilities = reader.read_probabilities().astype(np.float64)
            is_scored = is_selected[reader.indices] & ~np.isnan(probabilities[:, 0])
            versions = reader.read_versions().fill_null("").dictionary_encode()
            version_labels = np.array(list(map(get_metrics_label, versions.dictionary.to_pylist())))
            for version in set(version_labels.tolist()):
                has_version = is_scored & (version_labels == version)[versions.indices.to_numpy()]
                for interval in np.unique(intervals[reader.indices[has_version]]).tolist():
                    mask = has_version & (intervals[reader.indices] == interval)
                    indices = reader.indices[mask]
                    for column, target in enumerate(reader.layout.labels):
                        is_positive = ~np.isnan(entry.get_delays(compute_label_id(target))[indices])
                        histogram = _build_histogram(
                            probabilities[mask, column], is_positive, is_late[indices]
                        )
                        key = (version, target, interval)
                        self._histograms[key] = self._histograms.get(key, 0) + histogram

    def compute_quality(self, now: float) -> list[TargetQuality]:
        """Drop the expired intervals and summarize the others, newest version first."""
        first_interval = (now - self._max_age_seconds) // self._interval_seconds
        self._histograms = {
            key: histogram
            for key, histogram in self._histograms.items()
            if key[2] >= first_interval
        }
        totals: dict[tuple[str, str], Float64Array] = {}
        for (version, target, _), histogram in self._histograms.items():
            totals[version, target] = totals.get((version, target), 0) + histogram
        summaries = [
            _summarize_histogram(*key, total) for key, total in totals.items() if total[0].any()
        ]
        return sorted(summaries, key=lambda summary: summary.version, reverse=True)
