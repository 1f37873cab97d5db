"""The web console's data: one model's versions and this replica's traffic metrics."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Self, TypeVar

import pydantic
from fastapi import APIRouter

from clickodds.artifacts.manifest import FieldStatistics, Manifest
from clickodds.artifacts.versions import get_metrics_label, is_delta_version
from clickodds.errors import BundleError, ClickoddsError
from clickodds.kernels.hashing import hash_name
from clickodds_service.learning.status import LearnerStatus
from clickodds_service.observability.counters import Series
from clickodds_service.observability.metrics import LATENCY_BUCKETS, PROBABILITY_BUCKETS
from clickodds_service.observability.prometheus import read_replica_counters
from clickodds_service.outcomes.status import JoinStatus
from clickodds_service.repository.interfaces import ModelStorage
from clickodds_service.worker import Worker

_MAX_RECENT_VERSIONS, _MAX_RECENT_DELTAS = 10, 3
_Value = TypeVar("_Value")
_ByTarget = Annotated[
    dict[str, _Value],
    pydantic.Field(
        description="By label, if there are several.", exclude_if=lambda value: not value
    ),
]


class VersionSummary(pydantic.BaseModel):
    version: str
    roles: list[str] = []
    model: str | None = pydantic.Field(None, description="Null if the version cannot be read.")
    metrics: dict[str, float] = {}
    targets: _ByTarget[dict[str, float]] = {}

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        targets = {target.label: target.metrics for target in manifest.targets}
        return cls(
            version=manifest.version,
            model=manifest.model,
            metrics=manifest.metrics,
            targets=targets,
        )


class Distribution(pydantic.BaseModel):
    edges: list[float] = pydantic.Field(description="The buckets' upper bounds.")
    counts: list[float] = pydantic.Field(description="Per bucket, then the overflow bucket.")
    sum: float


class FieldDrift(pydantic.BaseModel):
    field: str
    live: FieldStatistics | None
    training: FieldStatistics | None


class Overview(pydantic.BaseModel):
    version: str
    versions: list[VersionSummary] = pydantic.Field(description="Recent and deployed versions.")
    counters: str = pydantic.Field(description="Counts are comparable only if this id is equal.")
    requests: dict[str, float] = pydantic.Field(description="Counts by status code since startup.")
    seconds: Distribution = pydantic.Field(description="Request latency.")
    scores: Distribution = pydantic.Field(description="The live version's predictions.")
    fields: list[FieldDrift]
    join: JoinStatus | None = pydantic.Field(description="Null until an outcome is received.")
    learner: LearnerStatus | None = pydantic.Field(description="Null until a learner has run.")
    targets: _ByTarget[Distribution] = {}


class _TrafficMetrics:
    """One model version's counters, summed over all routes except explain."""

    def __init__(self, values: dict[Series, float], model_name: str, version: str) -> None:
        self._totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for (name, label_pairs), value in values.items():
            labels = dict(label_pairs)
            if (
                labels.get("model") == model_name
                and labels.get("version", version) == version
                and labels.get("route") != "explain"
            ):
                key = labels.get("le") or labels.get("status") or labels.get("field", "")
                self._totals[name + labels.get("target", "")][key] += value
        self.request_counts = self._totals["requests_total"]

    def get_distribution(
        self, name: str, upper_bounds: Sequence[float], target: str = ""
    ) -> Distribution:
        buckets = self._totals[f"{name}_bucket{target}"]
        counts = [buckets[str(bound)] for bound in (*upper_bounds, "+Inf")]
        total = self._totals[f"{name}_sum{target}"][""]
        return Distribution(edges=list(upper_bounds), counts=counts, sum=total)

    def compute_field_statistics(self, field: str, row_count: float) -> FieldStatistics | None:
        unseen_count = self._totals["unseen_values_total"][field]
        missing_count = self._totals["missing_values_total"][field]
        # If a request fails partway, its first rows are in these counts but not in `row_count`.
        row_count = max(row_count, unseen_count + missing_count)
        if not row_count:
            return None
        return FieldStatistics(unseen=unseen_count / row_count, missing=missing_count / row_count)


@lru_cache(maxsize=1024)
def _read_version_summary(read_manifest: Callable[[str], Manifest], version: str) -> VersionSummary:
    return VersionSummary.from_manifest(read_manifest(version))


def _list_recent_versions(storage: ModelStorage) -> dict[str, VersionSummary]:
    summaries = {}
    with suppress(ClickoddsError, OSError):  # The console must keep working during an outage.
        versions = storage.bundles.list_versions()
        trained = [version for version in versions if not is_delta_version(version)]
        deltas = list(filter(is_delta_version, versions))
        for version in trained[-_MAX_RECENT_VERSIONS:] + deltas[-_MAX_RECENT_DELTAS:]:
            try:
                summary = _read_version_summary(storage.bundles.read_manifest, version)
                summaries[version] = summary.model_copy(deep=True)
            except BundleError:
                summaries[version] = VersionSummary(version=version)
    return summaries


def create_overview_router(worker: Worker) -> APIRouter:
    router = APIRouter(tags=["status"])

    @router.get("/v1/models/{name}/overview", summary="Versions and this replica's traffic")
    def get_overview(name: str) -> Overview:
        deployment = worker.engines[worker.resolve_model_name(name)].get_deployment()
        summaries = _list_recent_versions(worker.reconcilers[name].storage)
        for role, model in deployment.iter_roles():
            summary = VersionSummary.from_manifest(model.manifest)
            summaries.setdefault(model.version, summary).roles.append(role)
        manifest = deployment.live.manifest
        counters = read_replica_counters(worker.runtime_directory)
        traffic = _TrafficMetrics(counters, name, get_metrics_label(manifest.version))
        scores = traffic.get_distribution("probability", PROBABILITY_BUCKETS)
        return Overview(
            version=manifest.version,
            versions=[summaries[version] for version in sorted(summaries, reverse=True)],
            counters=f"{hash_name(str(worker.runtime_directory / name)):016x}",
            requests=traffic.request_counts,
            seconds=traffic.get_distribution("request_seconds", LATENCY_BUCKETS),
            scores=scores,
            learner=worker.learner_statuses.get(name),
            join=worker.join_supervisors[name].status if name in worker.join_supervisors else None,
            fields=[
                FieldDrift(
                    field=field.name,
                    live=traffic.compute_field_statistics(field.name, sum(scores.counts)),
                    training=manifest.shares.get(field.name),
                )
                for field in manifest.inputs.fields
            ],
            targets={
                target.label: traffic.get_distribution(
                    "target_probability", PROBABILITY_BUCKETS, target.label
                )
                for target in manifest.targets
            },
        )

    return router
