"""Transport-independent HTTP responses, and JSON decoding that raises client errors."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from clickodds.errors import ClickoddsError, InputError, MalformedError
from clickodds.schema.responses import ErrorResponse

Headers = tuple[tuple[str, str], ...]
JSON_HEADERS: Headers = (("content-type", "application/json"),)
BodyT = TypeVar("BodyT")

ResponseCallback = Callable[[int, bytes, Headers], None]
"""Sends a response's status, body and headers."""

_ERROR_HEADERS = {401: (("www-authenticate", "Bearer"),), 503: (("retry-after", "1"),)}
logger = logging.getLogger(__name__)


class HttpResponse(NamedTuple):
    status: int
    body: bytes
    headers: Headers = JSON_HEADERS


def build_json_response(content: Any) -> HttpResponse:
    return HttpResponse(200, msgspec.json.encode(content))


def build_error_response(error: Exception) -> HttpResponse:
    """An unexpected exception is logged and returned as status 500 without details."""
    if not isinstance(error, ClickoddsError):
        logger.error("request failed with an unexpected exception", exc_info=error)
        error = ClickoddsError("internal error; see the service log")
    body = ErrorResponse(str(error))
    if isinstance(error, InputError):
        body.row, body.field = error.row, error.field
    headers = JSON_HEADERS + _ERROR_HEADERS.get(error.status, ())
    return HttpResponse(error.status, msgspec.json.encode(body), headers)


def replace_nan_literals(body: bytes) -> bytes:
    """Replace each bare NaN, which `json.dumps` writes, by an empty string: a missing value.

    Null would also be missing, but would silently unset an option such as `value_per_click`.
    """
    if b"NaN" not in body:
        return body
    text = np.frombuffer(body.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    is_outside_string = ~np.logical_xor.accumulate(text == ord('"'))
    is_start = is_outside_string[:-2]
    for offset, byte in enumerate(b"NaN"):
        is_start &= text[offset : len(text) - 2 + offset] == byte
    output = np.frombuffer(body, np.uint8).copy()
    for offset, byte in enumerate(b'"" '):
        np.putmask(output[offset : len(text) - 2 + offset], is_start, byte)
    return output.tobytes()


def decode_json(
    decoder: msgspec.json.Decoder[BodyT], body: bytes, *, allow_invalid_utf8: bool = False
) -> BodyT:
    """Raise MalformedError for invalid JSON, and InputError for JSON of the wrong structure."""
    try:
        if not (allow_invalid_utf8 or body.isascii()):
            # msgspec does not validate `Raw` fields, so Latin-1 text would be scored as unseen.
            body.decode()
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        raise InputError(str(error)[:500]) from None
    except UnicodeDecodeError as error:
        raise MalformedError(f"the body is not JSON in UTF-8: {error}") from None
    except msgspec.DecodeError as error:
        if (replaced := replace_nan_literals(body)) != body:
            return decode_json(decoder, replaced, allow_invalid_utf8=allow_invalid_utf8)
        raise MalformedError(f"the body is not JSON: {error}") from None
    except RecursionError:
        raise InputError("the body is nested too deeply") from None
