"""The Open Inference Protocol (KServe and Triton v2) over REST, with the binary data extension."""

from importlib.metadata import version as get_package_version
from typing import Any

import pydantic
from fastapi import APIRouter

from clickodds.artifacts.manifest import Manifest
from clickodds.errors import MalformedError, NotFoundError
from clickodds.schema.log_columns import get_probability_columns
from clickodds_service.codecs.columns import SPAN_BYTES, offload_if_large
from clickodds_service.codecs.inference_protocol import (
    BINARY_MEDIA_TYPE,
    JSON_LENGTH_HEADER,
    InferRequest,
    InferResponse,
    RequestedOutput,
    decode_infer_request,
    encode_infer_response,
    get_requested_labels,
    select_outputs,
)
from clickodds_service.codecs.responses import HttpResponse
from clickodds_service.codecs.tensors import decode_tensors
from clickodds_service.engine.inference_engine import InferenceEngine
from clickodds_service.engine.loaded_model import LoadedModel
from clickodds_service.engine.request import InferenceRequest
from clickodds_service.http.endpoint import RequestContext, Route
from clickodds_service.http.openapi import JsonObject, build_json_schema, build_operation
from clickodds_service.worker import Worker


def _get_served_versions(engine: InferenceEngine) -> dict[str, LoadedModel]:
    """Return the live and canary versions. A shadow version cannot be requested."""
    roles = engine.get_deployment().iter_roles()
    return {model.version: model for role, model in roles if role != "shadow"}


def _resolve_version(engine: InferenceEngine, version: str) -> LoadedModel:
    models = _get_served_versions(engine)
    if version not in models:
        raise NotFoundError(
            f"version {version[:64]!r} is not served; served versions: {', '.join(models)}"
        )
    return models[version]


def _parse_json_length(context: RequestContext) -> int:
    value, body_length = context.headers.get(JSON_LENGTH_HEADER), len(context.body)
    if value is None:
        return body_length
    if not (value.isascii() and value.isdigit() and len(value) < 12 and int(value) <= body_length):
        raise MalformedError(
            f"Inference-Header-Content-Length must be an integer from 0 to {body_length}"
        )
    return int(value)


async def handle_infer(context: RequestContext) -> HttpResponse:
    body, engine = context.body, context.engine
    json_length = _parse_json_length(context)
    request = decode_infer_request(body[:json_length])
    value_count = len(request.inputs) * request.inputs[0].shape.row_count if request.inputs else 0
    context.reserve_bytes(SPAN_BYTES * value_count)
    binary_payload = memoryview(body)[json_length:]
    columns = await offload_if_large(
        max(len(body), value_count),
        lambda: decode_tensors(request.inputs, binary_payload, context.worker.settings),
    )
    version = context.headers.get(":version")
    inference_request = InferenceRequest(
        context.track_memory(columns.iterate_chunks),
        required_labels=get_requested_labels(request),
    )
    if version is None:
        model = engine.get_deployment().resolve_model(inference_request)
    else:
        model = _resolve_version(engine, version)
    is_binary_by_output = select_outputs(request, model.labels)
    outputs, _ = await engine.predict(inference_request, model)
    response = InferResponse(
        model_name=engine.name, model_version=model.version, id=request.id, outputs=[]
    )
    return encode_infer_response(response, outputs, model.labels, is_binary_by_output)


def _describe_infer(manifest: Manifest, row_schema: JsonObject) -> JsonObject:
    example_inputs = []
    for name, value in manifest.example.items():
        values = value if isinstance(value, list) else [value]
        example_inputs.append(
            {"name": name, "shape": [1, len(values)], "datatype": "BYTES", "data": values}
        )
    request_schema = build_json_schema(InferRequest, data={"type": "array"}, outputs=None)
    output_names = get_probability_columns(manifest.labels)
    output_schema = build_json_schema(list[RequestedOutput], name={"enum": output_names})
    request_schema["properties"]["outputs"] = output_schema
    return build_operation(
        request_schema,
        {"inputs": example_inputs},
        build_json_schema(InferResponse),
        binary_media_types=[BINARY_MEDIA_TYPE],
    )


ROUTE = Route(
    "infer",
    "Score input tensors, one per column",
    handle_infer,
    _describe_infer,
    paths=("/v2/models/{model}/infer", "/v2/models/{model}/versions/{{version}}/infer"),
)


class TensorMetadata(pydantic.BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(pydantic.BaseModel):
    name: str
    versions: list[str]
    platform: str = "clickodds"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


def _build_model_metadata(engine: InferenceEngine, model: LoadedModel) -> ModelMetadata:
    kinds = {field.column: field.kind for field in model.manifest.inputs.fields}
    inputs = [
        TensorMetadata(name=name, datatype="FP64" if kind == "number" else "BYTES", shape=[-1])
        for name, kind in kinds.items()
    ]
    versions = list(_get_served_versions(engine))
    outputs = [
        TensorMetadata(name=name, datatype="FP32", shape=[-1])
        for name in get_probability_columns(model.labels)
    ]
    return ModelMetadata(name=engine.name, versions=versions, inputs=inputs, outputs=outputs)


def create_v2_router(worker: Worker) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
    server_version = get_package_version("clickodds")

    def get_engine(name: str) -> InferenceEngine:
        return worker.engines[worker.resolve_model_name(name)]

    @router.get("", summary="Server metadata")
    async def get_server_metadata() -> dict[str, Any]:
        extensions = ["binary_tensor_data"]
        return {"name": "clickodds", "version": server_version, "extensions": extensions}

    @router.get("/health/live", summary="Server liveness")
    async def check_liveness() -> dict[str, bool]:
        return {"live": True}

    @router.get("/health/ready", summary="Server readiness: every model has a live version")
    async def check_readiness() -> dict[str, bool]:
        return {"ready": all(engine.get_deployment() for engine in worker.engines.values())}

    @router.get("/models/{name}", summary="Tensor metadata of the live version")
    async def get_model_metadata(name: str) -> ModelMetadata:
        engine = get_engine(name)
        return _build_model_metadata(engine, engine.get_deployment().live)

    @router.get("/models/{name}/versions/{version}", summary="Tensor metadata of one version")
    async def get_version_metadata(name: str, version: str) -> ModelMetadata:
        engine = get_engine(name)
        return _build_model_metadata(engine, _resolve_version(engine, version))

    @router.get("/models/{name}/ready", summary="Model readiness")
    async def check_model_readiness(name: str) -> dict[str, Any]:
        return {"name": name, "ready": bool(get_engine(name).get_deployment())}

    @router.get("/models/{name}/versions/{version}/ready", summary="Version readiness")
    async def check_version_readiness(name: str, version: str) -> dict[str, Any]:
        return {"name": name, "ready": bool(_resolve_version(get_engine(name), version))}

    return router
