"""Creates an endpoint for each scoring route and model, and exposes them through ASGI."""

import asyncio
from time import perf_counter

from fastapi import APIRouter, Request, Response

from clickodds.errors import ClickoddsError
from clickodds_service.codecs.responses import Headers, HttpResponse
from clickodds_service.http.batching_endpoint import BatchingEndpoint
from clickodds_service.http.endpoint import Endpoint
from clickodds_service.http.request_body import read_request_body
from clickodds_service.http.routes import (
    batch,
    explain,
    feedback,
    openrtb,
    outcomes,
    predict,
    rank,
    v2,
)
from clickodds_service.worker import Worker

ROUTES = [
    predict.ROUTE,
    batch.ROUTE,
    rank.ROUTE,
    openrtb.ROUTE,
    v2.ROUTE,
    explain.ROUTE,
    outcomes.ROUTE,
    *feedback.ROUTES,
]


def create_endpoints(worker: Worker) -> dict[str, Endpoint]:
    """Return the endpoints by path. Paths without a model name exist only for a single model."""
    endpoints = {}
    for engine in worker.engines.values():
        for route in ROUTES:
            endpoint_class = BatchingEndpoint if route is predict.ROUTE else Endpoint
            endpoint = endpoint_class(route, worker, engine)
            for path in route.paths or (f"/v1/{route.name}", f"/v1/models/{{model}}/{route.name}"):
                if "{model}" in path or len(worker.engines) == 1:
                    endpoints[path.format(model=engine.name)] = endpoint
    return endpoints


def to_asgi_response(response: HttpResponse) -> Response:
    return Response(response.body, response.status, dict(response.headers))


def _add_asgi_route(router: APIRouter, path: str, endpoint: Endpoint) -> None:
    parameter = {"name": "version", "in": "path", "required": True, "schema": {"type": "string"}}
    extra = {"parameters": [parameter]} if "{version}" in path else None

    @router.post(
        path, name=endpoint.route.name, summary=endpoint.route.summary, openapi_extra=extra
    )
    async def handle_request(request: Request) -> Response:
        try:
            body = await read_request_body(
                request, endpoint.max_body_bytes, endpoint.admission_controller
            )
        except ClickoddsError as error:
            return to_asgi_response(endpoint.reject_request(error, perf_counter()))
        response: asyncio.Future[HttpResponse] = asyncio.get_running_loop().create_future()

        def send_response(status: int, body: bytes, headers: Headers) -> None:
            if not response.done():
                response.set_result(HttpResponse(status, body, headers))

        path_parameters = {f":{name}": value for name, value in request.path_params.items()}
        endpoint.submit_request(body, {**request.headers, **path_parameters}, send_response)
        return to_asgi_response(await response)


def create_scoring_router(endpoints: dict[str, Endpoint]) -> APIRouter:
    router = APIRouter(tags=["scoring"])
    for path, endpoint in endpoints.items():
        _add_asgi_route(router, path, endpoint)
    return router
