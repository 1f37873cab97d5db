"""Read an ASGI request body subject to the route's size limit and admission control."""

from starlette.requests import ClientDisconnect, Request

from clickodds.errors import MalformedError
from clickodds_service.codecs.compression import create_body_too_large_error
from clickodds_service.engine.admission import AdmissionController, create_overload_error


async def read_request_body(
    request: Request, max_bytes: int, admission_controller: AdmissionController
) -> bytes:
    """The body's bytes are reserved in `admission_controller` only while they are being read."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise create_body_too_large_error(max_bytes)
    chunks: list[bytes] = []
    reserved_bytes = 0
    try:
        async for chunk in request.stream():
            if reserved_bytes + len(chunk) > max_bytes:
                raise create_body_too_large_error(max_bytes)
            if len(chunk) > admission_controller.available_bytes:
                raise create_overload_error()
            admission_controller.available_bytes -= len(chunk)
            reserved_bytes += len(chunk)
            chunks.append(chunk)
    except ClientDisconnect:
        raise MalformedError("the client disconnected before sending the full body") from None
    finally:
        admission_controller.available_bytes += reserved_bytes
    return b"".join(chunks)
