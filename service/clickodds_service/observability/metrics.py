"""Metrics recorded on the request path. The `prometheus` module exports them."""

from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clickodds.arrays import Float32Array, Float64Array
from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.versions import get_metrics_label
from clickodds.inference.batches import ModelOutputs
from clickodds.kernels.jit import kernel
from clickodds_service.observability.counters import Series, build_series, create_counters

LATENCY_BUCKETS = (5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)
BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 2048, 8192)
PROBABILITY_BUCKETS = tuple(
    float(f"{mantissa}e{exponent}")
    for exponent in range(-5, 0)
    for mantissa in (1, 1.5, 2, 3, 5, 7)
)
SHADOW_GAP_BUCKETS = (0.001, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)
STATUS_CODES = (200, 400, 401, 404, 409, 413, 415, 422, 500, 503)


@kernel
def _observe_all(values: Float32Array, upper_bounds: Float64Array, counters: Float64Array) -> None:
    for value in values:
        bucket = 0
        for bound in upper_bounds:
            bucket += value > bound
        counters[bucket] += 1
        counters[-1] += value


@kernel
def _observe_columns(
    values: Float32Array, upper_bounds: Float64Array, counters: Float64Array
) -> None:
    for column in range(values.shape[1]):
        _observe_all(values[:, column], upper_bounds, counters[column])


def _build_histogram_series(
    name: str, upper_bounds: Sequence[float], **labels: object
) -> list[Series]:
    return [
        *(build_series(f"{name}_bucket", **labels, le=bound) for bound in (*upper_bounds, "+Inf")),
        build_series(f"{name}_sum", **labels),
    ]


def _compute_relative_gaps(shadow: Float32Array, served: Float32Array) -> Float32Array:
    gaps: Float32Array = np.abs(shadow - served) / np.maximum(served, np.float32(1e-12))
    return gaps


class Histogram:
    """Stores a non-cumulative count for each bucket, followed by the sum of the observations."""

    def __init__(
        self, directory: Path, name: str, upper_bounds: Sequence[float], **labels: object
    ) -> None:
        series = _build_histogram_series(name, upper_bounds, **labels)
        self._upper_bounds = upper_bounds
        self._upper_bound_array = np.array(upper_bounds, np.float64)
        self._counter_array = create_counters(directory, series)
        self._counters = self._counter_array.data  # A memoryview has faster scalar updates.

    def observe(self, value: float, count: int = 1) -> None:
        self._counters[bisect_left(self._upper_bounds, value)] += count
        self._counters[-1] += value * count  # type: ignore[call-overload]

    def observe_all(self, values: Float32Array) -> None:
        _observe_all(values, self._upper_bound_array, self._counter_array)


class TargetHistograms:
    """One `Histogram` per target, all updated by one kernel call."""

    def __init__(
        self,
        directory: Path,
        name: str,
        upper_bounds: Sequence[float],
        targets: Sequence[str],
        **labels: object,
    ) -> None:
        series = [
            each
            for target in targets
            for each in _build_histogram_series(name, upper_bounds, **labels, target=target)
        ]
        self._upper_bounds = np.array(upper_bounds, np.float64)
        self._counters = create_counters(directory, series).reshape(len(targets), -1)

    def observe_all(self, values: Float32Array) -> None:
        """`values` is [row_count, target_count]."""
        _observe_columns(values, self._upper_bounds, self._counters)

    def observe_target(self, target_index: int, values: Float32Array) -> None:
        _observe_all(values, self._upper_bounds, self._counters[target_index])


class RouteMetrics:
    """Request counts and latency for one route of one model."""

    def __init__(self, directory: Path, model_name: str, route: str) -> None:
        labels = {"model": model_name, "route": route}
        series = [build_series("requests_total", **labels, status=code) for code in STATUS_CODES]
        self._request_counts = create_counters(directory, series).data
        self._latency = Histogram(directory, "request_seconds", LATENCY_BUCKETS, **labels)

    def record_request(self, status: int, latency_seconds: float, request_count: int = 1) -> None:
        self._request_counts[STATUS_CODES.index(status)] += request_count
        self._latency.observe(latency_seconds, request_count)


class VersionMetrics:
    """Prediction and input drift metrics for one model version."""

    def __init__(self, directory: Path, model_name: str, manifest: Manifest) -> None:
        labels = {"model": model_name, "version": get_metrics_label(manifest.version)}
        self.probabilities = Histogram(directory, "probability", PROBABILITY_BUCKETS, **labels)
        self.batch_rows = Histogram(directory, "batch_rows", BATCH_SIZE_BUCKETS, **labels)
        self.shadow_gaps = Histogram(directory, "shadow_relative_gap", SHADOW_GAP_BUCKETS, **labels)
        self._targets = targets = manifest.labels
        if len(targets) > 1:
            self._target_probabilities = TargetHistograms(
                directory, "target_probability", PROBABILITY_BUCKETS, targets, **labels
            )
            self._target_shadow_gaps = TargetHistograms(
                directory, "target_shadow_relative_gap", SHADOW_GAP_BUCKETS, targets, **labels
            )
        field_series = [
            build_series(name, **labels, field=field.name)
            for field in manifest.inputs.fields
            for name in ("unseen_values_total", "missing_values_total")
        ]
        self.field_counts = create_counters(directory, field_series).reshape(-1, 2)
        """[field_count, 2], incremented by `Encoder.count_unseen_and_missing`."""
        names = ("extra_names_total", "shadow_skipped_total")
        counters = create_counters(directory, [build_series(name, **labels) for name in names])
        self.unknown_columns, self.shadow_skipped = counters[:1], counters[1:]

    def record_batch(self, outputs: ModelOutputs) -> None:
        """Record the size and the predictions of one batch."""
        self.batch_rows.observe(len(outputs.probabilities))
        self.probabilities.observe_all(outputs.probabilities)
        if outputs.targets is not None:
            self._target_probabilities.observe_all(outputs.targets)

    def record_shadow_gaps(
        self, outputs: ModelOutputs, served: ModelOutputs, served_labels: Sequence[str]
    ) -> None:
        """Compare this version's outputs with the served ones."""
        # Callers read `probability`, so its gap matters even if the primary label differs.
        gaps = _compute_relative_gaps(outputs.probabilities, served.probabilities)
        self.shadow_gaps.observe_all(gaps)
        if outputs.targets is None:
            return
        for index, label in enumerate(self._targets):
            if label in served_labels:
                served_column = served.by_target[:, served_labels.index(label)]
                gaps = _compute_relative_gaps(outputs.targets[:, index], served_column)
                self._target_shadow_gaps.observe_target(index, gaps)

    def warm_up(self) -> None:
        """Load the compiled kernel at startup instead of during the first request."""
        self.probabilities.observe_all(np.empty(0, np.float32))
        if len(self._targets) > 1:
            self._target_probabilities.observe_all(np.empty((0, len(self._targets)), np.float32))
