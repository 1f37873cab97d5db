"""The FastAPI application: routers, error handlers and the OpenAPI document."""

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from clickodds.errors import ClickoddsError, InputError, MalformedError, UnavailableError
from clickodds_service.codecs.array_limits import warm_up_array_scanner
from clickodds_service.codecs.probabilities import warm_up_probability_encoder
from clickodds_service.codecs.responses import build_error_response
from clickodds_service.codecs.tensors import warm_up_tensor_decoder
from clickodds_service.http.endpoint import Endpoint
from clickodds_service.http.openapi import ERROR_RESPONSES, build_row_schema
from clickodds_service.http.routes.admin import create_admin_router
from clickodds_service.http.routes.overview import create_overview_router
from clickodds_service.http.routes.pages import add_page_routes
from clickodds_service.http.routes.scoring import (
    create_endpoints,
    create_scoring_router,
    to_asgi_response,
)
from clickodds_service.http.routes.status import create_status_router
from clickodds_service.http.routes.v2 import create_v2_router
from clickodds_service.worker import Worker


def _add_error_handlers(app: FastAPI, worker: Worker) -> None:
    @app.exception_handler(ClickoddsError)
    async def handle_clickodds_error(_: Request, error: ClickoddsError) -> Response:
        return to_asgi_response(build_error_response(error))

    @app.exception_handler(OSError)
    async def handle_os_error(_: Request, error: OSError) -> Response:
        return to_asgi_response(build_error_response(UnavailableError(str(error))))

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        if first_error["type"] == "json_invalid":
            return to_asgi_response(build_error_response(MalformedError("the body is not JSON")))
        field = ".".join(map(str, first_error["loc"][1:])) or None
        return to_asgi_response(build_error_response(InputError(first_error["msg"], field=field)))

    @app.exception_handler(HTTPException)
    async def handle_routing_error(_: Request, error: HTTPException) -> Response:
        message = error.detail
        if error.status_code == 404:
            names = ", ".join(worker.engines)
            message = f"no such route or model; see /docs for routes (available models: {names})"
        return JSONResponse({"error": message}, error.status_code, error.headers)


def _build_openapi_document(app: FastAPI, endpoints: dict[str, Endpoint]) -> dict[str, Any]:
    app.openapi_schema = None  # Discard FastAPI's cache, because a reload may change the fields.
    document = FastAPI.openapi(app)
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"] |= ERROR_RESPONSES
    for unused_schema in ("HTTPValidationError", "ValidationError"):
        document["components"]["schemas"].pop(unused_schema, None)
    for path, endpoint in endpoints.items():
        if deployment := endpoint.engine.deployment:
            manifest = deployment.live.manifest
            operation = endpoint.route.describe(manifest, build_row_schema(manifest))
            document["paths"][path]["post"] |= operation
    return document


def create_app(worker: Worker) -> FastAPI:
    endpoints = create_endpoints(worker)

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        await asyncio.to_thread(worker.start)
        warm_up_tensor_decoder()
        warm_up_array_scanner()
        warm_up_probability_encoder()
        # A full garbage collection over the imported libraries would stall a request for tens of
        # milliseconds, so exclude them from future collections.
        gc.collect()
        gc.freeze()
        yield {"worker": worker, "endpoints": endpoints}
        await asyncio.to_thread(worker.stop)

    app = FastAPI(
        title="clickodds",
        summary="Click-through rate prediction",
        version=version("clickodds"),
        lifespan=manage_lifespan,
        docs_url=None,
        redoc_url=None,
    )
    app.include_router(create_scoring_router(endpoints))
    app.include_router(create_status_router(worker))
    app.include_router(create_v2_router(worker))
    app.include_router(create_admin_router(worker))
    app.include_router(create_overview_router(worker))
    add_page_routes(app)
    _add_error_handlers(app, worker)
    app.openapi = lambda: _build_openapi_document(app, endpoints)  # type: ignore[method-assign]
    return app
