"""Model metadata, health probes and Prometheus metrics."""

from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from clickodds.schema.responses import ModelInfo, TargetInfo
from clickodds_service.codecs.responses import build_json_response
from clickodds_service.http.openapi import build_json_content, build_json_schema
from clickodds_service.http.routes.scoring import to_asgi_response
from clickodds_service.learning.status import build_learner_series
from clickodds_service.observability.prometheus import (
    build_model_gauges,
    read_replica_counters,
    render_prometheus_text,
)
from clickodds_service.outcomes.status import build_join_series
from clickodds_service.worker import Worker


def _describe_response(body_type: Any) -> dict[int | str, dict[str, Any]]:
    """FastAPI cannot derive a response schema from a msgspec type."""
    return {200: {"content": build_json_content(build_json_schema(body_type))}}


def create_status_router(worker: Worker) -> APIRouter:
    router = APIRouter(tags=["status"])

    def build_model_info(name: str | None) -> ModelInfo:
        engine = worker.engines[worker.resolve_model_name(name)]
        manifest = engine.get_deployment().live.manifest
        return ModelInfo(
            name=engine.name,
            version=manifest.version,
            model=manifest.model,
            created=manifest.created,
            label=manifest.label,
            base_rate=manifest.base_rate,
            fields=[field.model_dump() for field in manifest.inputs.fields],
            metrics=manifest.metrics,
            example={"fields": manifest.example},
            targets={
                each.label: TargetInfo(each.base_rate, each.metrics) for each in manifest.targets
            }
            or None,
            funnel=manifest.funnel,
        )

    @router.get(
        "/v1/model",
        summary="Metadata of the live version, if the service has one model",
        responses=_describe_response(ModelInfo),
    )
    async def get_default_model() -> Response:
        return to_asgi_response(build_json_response(build_model_info(None)))

    @router.get(
        "/v1/models",
        summary="Metadata of each model's live version",
        responses=_describe_response(list[ModelInfo]),
    )
    async def list_models() -> Response:
        names = [name for name, engine in worker.engines.items() if engine.deployment]
        return to_asgi_response(build_json_response(list(map(build_model_info, names))))

    @router.get(
        "/v1/models/{name}",
        summary="Metadata of one model's live version",
        responses=_describe_response(ModelInfo),
    )
    @router.get("/v1/models/{name}/model", include_in_schema=False)
    async def get_model(name: str) -> Response:
        return to_asgi_response(build_json_response(build_model_info(name)))

    @router.get("/health/live", summary="Liveness probe")
    async def check_liveness() -> dict[str, str]:
        return {"status": "live"}

    @router.get("/health/ready", summary="Readiness probe: every model has a live version")
    async def check_readiness() -> dict[str, str]:
        for engine in worker.engines.values():
            engine.get_deployment()  # Raises UnavailableError until the model is loaded.
        return {"status": "ready"}

    @router.get(
        "/metrics",
        summary="Prometheus metrics, aggregated over this replica's workers",
        response_class=PlainTextResponse,
    )
    def get_metrics() -> Response:
        values = read_replica_counters(worker.runtime_directory)
        for name, engine in worker.engines.items():
            roles = engine.deployment.iter_roles() if engine.deployment else ()
            values.update(build_model_gauges(name, {role: model.manifest for role, model in roles}))
        for name, supervisor in worker.join_supervisors.items():
            if status := supervisor.status:
                values.update(build_join_series(name, status))
            if learner_status := worker.learner_statuses.get(name):
                values.update(build_learner_series(name, learner_status))
        return Response(render_prometheus_text(values), media_type=CONTENT_TYPE_LATEST)

    return router
