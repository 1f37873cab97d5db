"""Export metrics in the Prometheus text format, aggregated over a replica's workers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.versions import get_metrics_label, get_sequence
from clickodds_service.observability.counters import (
    Labels,
    Series,
    aggregate_counters,
    build_series,
)

_METRIC_FAMILIES = {
    "requests": ("counter", "Completed scoring requests."),
    "request_seconds": ("histogram", "Latency from the request's last byte to the response."),
    "batch_rows": ("histogram", "Rows per inference batch."),
    "probability": ("histogram", "Predicted probabilities."),
    "target_probability": ("histogram", "Predicted probabilities of each of several targets."),
    "unseen_values": ("counter", "Rows with an out-of-vocabulary value for the field."),
    "missing_values": ("counter", "Rows with a missing value for the field."),
    "extra_names": ("counter", "Request columns that the model does not read."),
    "shadow_relative_gap": ("histogram", "|shadow - served| / served, per row."),
    "target_shadow_relative_gap": ("histogram", "|shadow - served| / served, per row and target."),
    "shadow_skipped": ("counter", "Batches that the shadow skipped due to overload or an error."),
    "logged_rows": ("counter", "Rows sampled for the prediction log, by outcome."),
    "kept_rows": ("counter", "Scored rows with a request id, written to the store or dropped."),
    "outcomes": ("counter", "Accepted outcomes, by the join's result."),
    "joined_rows": ("counter", "Rows that the join released, by stage."),
    "waiting_outcomes": ("gauge", "Outcomes whose scored row has not arrived."),
    "outcome_backlog_seconds": ("gauge", "Age of the oldest outcome that the join has not read."),
    "live_rows": ("gauge", "Scored and shown rows in the quality window."),
    "live_positives": ("gauge", "Positive labels in the quality window."),
    "live_predicted_positives": ("gauge", "Sum of the served probabilities in the quality window."),
    "live_log_loss": ("gauge", "Log loss of the served probabilities."),
    "live_auc": ("gauge", "AUC of the served probabilities."),
    "live_predicted_over_observed": ("gauge", "Predicted positives / observed positives."),
    "live_calibration_predicted": ("gauge", "Mean served probability, by decile."),
    "live_calibration_observed": ("gauge", "Positive rate, by decile of the served probability."),
    "learner_state": ("gauge", "1 for the learner's current state."),
    "learner_lag_seconds": ("gauge", "Age of the oldest joined event that is not yet learned."),
    "learner_values": ("gauge", "Table rows that the learner has added since training."),
    "learner_events": ("counter", "Impressions and positives that the learner read, by result."),
    "learner_updates": ("counter", "The learner's updates, by result."),
    "cache_hits": ("counter", "Embedding lookups served from the local cache."),
    "cache_misses": ("counter", "Embedding rows fetched from Redis."),
    "redis_errors": ("counter", "Redis calls that failed or found missing rows."),
    "lost_histories": ("counter", "History fetches that failed because Redis lost data."),
    "training_unseen_share": ("gauge", "Out-of-vocabulary rate on the validation set."),
    "training_missing_share": ("gauge", "Missing value rate on the validation set."),
    "base_rate": ("gauge", "Click rate of the version's training data."),
    "target_base_rate": ("gauge", "Positive rate of each of several targets in the training data."),
    "version_info": ("gauge", "1 for each deployed version, labeled with its role."),
    "delta_sequence": ("gauge", "The number of the deployed delta version, or 0 if trained."),
    "ready": ("gauge", "1 if the model has a live version."),
}


def build_model_gauges(
    model_name: str, manifests_by_role: Mapping[str, Manifest]
) -> Iterator[tuple[Series, float]]:
    """`manifests_by_role` is empty until the model is loaded."""
    yield build_series("ready", model=model_name), bool(manifests_by_role)
    for role, manifest in manifests_by_role.items():
        labels = {"model": model_name, "version": get_metrics_label(manifest.version)}
        yield build_series("version_info", **labels, role=role), 1
        yield build_series("delta_sequence", **labels, role=role), get_sequence(manifest.version)
        yield build_series("base_rate", **labels), manifest.base_rate
        for target in manifest.targets:
            yield build_series("target_base_rate", **labels, target=target.label), target.base_rate
        for field, statistics in manifest.shares.items():
            yield build_series("training_unseen_share", **labels, field=field), statistics.unseen
            yield build_series("training_missing_share", **labels, field=field), statistics.missing


def read_replica_counters(runtime_directory: Path) -> dict[Series, float]:
    """Sum the counters of all workers. Histogram buckets are not cumulative."""
    version_directories = runtime_directory.glob("models/*/*/counters")
    return aggregate_counters([runtime_directory / "counters", *version_directories])


class _SeriesCollector(Collector):
    def __init__(self, values: dict[Series, float]) -> None:
        self._values = values

    def collect(self) -> Iterator[Metric]:
        families = {
            name: Metric(f"clickodds_{name}", help_text, metric_type)
            for name, (metric_type, help_text) in _METRIC_FAMILIES.items()
        }
        cumulative_counts: dict[tuple[str, Labels], float] = defaultdict(float)
        for (name, labels), value in self._values.items():
            family = families[name if name in families else name.rpartition("_")[0]]
            if name.endswith("_bucket"):
                cumulative_counts[name, labels[:-1]] += value
                value = cumulative_counts[name, labels[:-1]]
                if labels[-1] == ("le", "+Inf"):
                    family.add_sample(f"{family.name}_count", dict(labels[:-1]), value)
            family.add_sample(f"clickodds_{name}", dict(labels), value)
        return iter(families.values())


def render_prometheus_text(values: dict[Series, float]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_SeriesCollector(values))
    return generate_latest(registry)
