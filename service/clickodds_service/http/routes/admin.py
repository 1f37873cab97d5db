"""Rollout routes, which require the admin token."""

from collections.abc import Callable, Coroutine
from typing import Any

import pydantic
from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from clickodds.artifacts.versions import VERSION_PATTERN
from clickodds.errors import ConflictError
from clickodds.schema.base import FrozenModel
from clickodds_service.history.factory import get_integrity_monitor
from clickodds_service.http.request_body import read_request_body
from clickodds_service.repository.rollout_state import Canary, LearningState, Rollout, WorkerStatus
from clickodds_service.rollout.controller import RolloutController
from clickodds_service.rollout.version_selection import get_newest_version
from clickodds_service.worker import Worker

_MAX_BODY_BYTES = 4096


class ModelRequest(FrozenModel):
    model: str | None = pydantic.Field(None, description="Required if there are several models.")


class VersionRequest(ModelRequest):
    version: str | None = pydantic.Field(
        None, pattern=VERSION_PATTERN, description="Defaults to the newest version."
    )


class ActivationRequest(VersionRequest):
    force: bool = pydantic.Field(
        False, description="Accept labels or required inputs that differ from the live version's."
    )


class RollbackRequest(ModelRequest):
    version: str | None = pydantic.Field(
        None, pattern=VERSION_PATTERN, description="Defaults to the previously live version."
    )


class PauseRequest(ModelRequest):
    reason: str = pydantic.Field("requested by an operator", min_length=1, max_length=512)


class CanaryRequest(ActivationRequest):
    share: float = pydantic.Field(gt=0, le=1, description="The canary's fraction of the traffic.")
    sticky: str | None = pydantic.Field(
        None, min_length=1, max_length=128, description="The column to use for sticky routing."
    )


class RolloutResponse(pydantic.BaseModel):
    model: str
    version: str
    canary: Canary | None
    shadow: str | None


class ModelStatus(pydantic.BaseModel):
    model: str
    rollout: Rollout | None
    learning: LearningState
    versions: list[str]
    workers: list[WorkerStatus]


def _create_authenticated_route_class(worker: Worker) -> type[APIRoute]:
    """Check the token and the body size first. FastAPI would read the body before dependencies."""

    class AuthenticatedRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle_request = super().get_route_handler()

            async def authenticate_request(request: Request) -> Response:
                worker.check_admin_token(request.headers.get("authorization"))
                body = await read_request_body(
                    request, _MAX_BODY_BYTES, worker.admission_controller
                )

                async def receive_body() -> dict[str, Any]:
                    return {"type": "http.request", "body": body or b"{}"}

                # Parse JSON regardless of Content-Type, because `curl -d` declares a form.
                scope = request.scope | {"headers": [(b"content-type", b"application/json")]}  # type: ignore[operator]
                return await handle_request(Request(scope, receive_body))

            return authenticate_request

    return AuthenticatedRoute


def create_admin_router(worker: Worker) -> APIRouter:
    router = APIRouter(
        prefix="/admin",
        tags=["admin"],
        route_class=_create_authenticated_route_class(worker),
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # For the OpenAPI document only.
    )

    def update_rollout(
        model: str | None, update: Callable[[RolloutController], Rollout]
    ) -> RolloutResponse:
        name = worker.resolve_model_name(model)
        rollout = update(worker.controllers[name])
        return RolloutResponse(
            model=name, version=rollout.live, canary=rollout.canary, shadow=rollout.shadow
        )

    def resolve_version(request: VersionRequest) -> str:
        storage = worker.reconcilers[worker.resolve_model_name(request.model)].storage
        return request.version or get_newest_version(storage)

    @router.post("/reload", summary="Make a version live on every worker")
    def activate_version(request: ActivationRequest) -> RolloutResponse:
        version = resolve_version(request)
        return update_rollout(
            request.model, lambda controller: controller.activate_version(version, request.force)
        )

    @router.post("/rollback", summary="Roll back to a previous version and pause learning")
    def roll_back(request: RollbackRequest) -> RolloutResponse:
        return update_rollout(
            request.model, lambda controller: controller.roll_back(request.version)
        )

    @router.post("/learning/pause", summary="Stop delta versions from becoming live")
    def pause_learning(request: PauseRequest) -> LearningState:
        controller = worker.controllers[worker.resolve_model_name(request.model)]
        return controller.set_pause_reason(request.reason)

    @router.post("/learning/resume", summary="Continue learning from the live version")
    def resume_learning(request: ModelRequest) -> LearningState:
        return worker.controllers[worker.resolve_model_name(request.model)].set_pause_reason(None)

    @router.post("/canary", summary="Route a fraction of the traffic to a version")
    def start_canary(request: CanaryRequest) -> RolloutResponse:
        version = resolve_version(request)
        canary = Canary(version=version, share=request.share, sticky=request.sticky)
        return update_rollout(
            request.model, lambda controller: controller.set_canary(canary, request.force)
        )

    @router.delete("/canary", summary="Stop the canary")
    def stop_canary(model: str | None = None) -> RolloutResponse:
        return update_rollout(model, lambda controller: controller.set_canary(None))

    @router.post("/shadow", summary="Mirror the traffic to a version, for metrics only")
    def start_shadow(request: VersionRequest) -> RolloutResponse:
        version = resolve_version(request)
        return update_rollout(request.model, lambda controller: controller.set_shadow(version))

    @router.delete("/shadow", summary="Stop the shadow")
    def stop_shadow(model: str | None = None) -> RolloutResponse:
        return update_rollout(model, lambda controller: controller.set_shadow(None))

    @router.post("/accept-history-loss", summary="Serve users whose history Redis lost as new")
    def accept_history_loss(request: ModelRequest) -> ModelRequest:
        name = worker.resolve_model_name(request.model)
        if (monitor := get_integrity_monitor(name, worker.settings)) is None:
            raise ConflictError(f"model {name!r} does not store its histories in Redis")
        monitor.accept_loss()
        return ModelRequest(model=name)

    @router.get("/status", summary="Rollout state and worker status across all replicas")
    def get_status() -> list[ModelStatus]:
        storages = [reconciler.storage for reconciler in worker.reconcilers.values()]
        return [
            ModelStatus(
                model=storage.name,
                rollout=storage.rollouts.read_rollout(),
                learning=storage.rollouts.read_learning_state(),
                versions=storage.bundles.list_versions(),
                workers=storage.workers.list_workers(),
            )
            for storage in storages
        ]

    return router
