"""Synchronous HTTP client for the scoring service."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from clickodds import errors
from clickodds.schema.explanation import Explanation
from clickodds.schema.responses import (
    BatchResponse,
    ErrorResponse,
    FeedbackResponse,
    ModelInfo,
    OpenRtbResponse,
    OutcomesResponse,
    PredictResponse,
    RankResponse,
)
from clickodds.serialization import encode_json

Row = Mapping[str, Any]
ResponseT = TypeVar("ResponseT")

_JSON_MEDIA_TYPE = "application/json"
_ARROW_MEDIA_TYPE = "application/vnd.apache.arrow.stream"
_ERROR_TYPES_BY_STATUS: dict[int, type[errors.ClickoddsError]] = {
    error_type.status: error_type
    for error_type in (
        errors.MalformedError,
        errors.UnauthorizedError,
        errors.NotFoundError,
        errors.ConflictError,
        errors.TooLargeError,
        errors.InputError,
        errors.UnavailableError,
    )
} | dict.fromkeys((408, 429, 502, 504), errors.UnavailableError)
# The service responds once every worker has loaded the version, and has its own timeout.
_ROLLOUT_TIMEOUT_SECONDS = 600


class UnreachableError(errors.UnavailableError):
    """The connection failed or timed out before a response arrived."""


class _RolloutResponse(msgspec.Struct):
    version: str


def _parse_error(response: httpx.Response) -> errors.ClickoddsError:
    status = response.status_code
    try:
        body = msgspec.json.decode(response.content, type=ErrorResponse)
    except msgspec.DecodeError:  # The response came from a proxy or another program.
        body = ErrorResponse(
            f"{response.url.path} returned status {status}: {response.text[:200]!r}"
        )
    error_type = _ERROR_TYPES_BY_STATUS.get(status, errors.ClickoddsError)
    if not issubclass(error_type, errors.InputError):
        return error_type(body.error)
    location_prefix = str(error_type("", row=body.row, field=body.field))
    return error_type(body.error.removeprefix(location_prefix), row=body.row, field=body.field)


def _omit_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


class Client:
    """A thread-safe client with persistent connections. It never retries a request.

    Args:
        model: The model name, required if the service has several models.
        token: The admin token, or the ingest token for a client that sends feedback or outcomes.
        options: Passed to `httpx.Client`.
    """

    def __init__(
        self, url: str, *, model: str | None = None, token: str | None = None, **options: Any
    ) -> None:
        self._model_name = model
        self._path_prefix = "/v1" if model is None else f"/v1/models/{quote(model, safe='')}"
        self._admin_headers = {"authorization": f"Bearer {token}"} if token else {}
        # Ignore proxy environment variables by default, so rows and the token do not leak.
        options = {"timeout": 30, "trust_env": False, **options}
        try:
            self._http = httpx.Client(base_url=url, **options)
        except httpx.InvalidURL as error:
            raise errors.InputError(f"invalid service URL: {error}") from None

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def predict(self, fields: Row, *, history: Sequence[Row] | None = None) -> PredictResponse:
        """Score one row. For a history model, `history` overrides the user's stored events."""
        body = _omit_none(fields=fields, history=history)
        return self._post_json("predict", body, PredictResponse)

    def batch(self, rows: Iterable[Row] | Any) -> BatchResponse:
        """Score many rows. Dictionaries are sent as JSON, and data frames as Arrow."""
        if hasattr(rows, "__arrow_c_stream__"):
            from clickodds.client.arrow_stream import encode_arrow_stream

            if body := encode_arrow_stream(rows):
                path = f"{self._path_prefix}/predict/batch"
                headers = {"content-type": _ARROW_MEDIA_TYPE}
                return self._send_request(path, body, BatchResponse, headers)
            rows = rows.to_dict("records")  # type: ignore[union-attr]
        return self._post_json("predict/batch", {"rows": list(rows)}, BatchResponse)

    def rank(
        self,
        context: Row,
        candidates: Sequence[Row],
        *,
        top_k: int | None = None,
        value_per_click: float | Sequence[float] | None = None,
        objective: Mapping[str, float | Sequence[float]] | None = None,
        history: Sequence[Row] | None = None,
    ) -> RankResponse:
        """Rank `candidates` by probability, or by eCPM if values are given.

        `objective` maps labels to the value of one positive; `value_per_click` is the primary's.
        """
        body = {"context": context, "candidates": candidates}
        options = _omit_none(
            top_k=top_k, value_per_click=value_per_click, objective=objective, history=history
        )
        return self._post_json("rank", body | options, RankResponse)

    def openrtb(
        self,
        request: Row | bytes,
        candidates: Sequence[Row] | None = None,
        *,
        top_k: int | None = None,
        value_per_click: float | Sequence[float] | None = None,
        objective: Mapping[str, float | Sequence[float]] | None = None,
    ) -> OpenRtbResponse:
        """Score a bid request, passed as a dictionary or as the exchange's raw JSON bytes."""
        body: Any = msgspec.Raw(request) if isinstance(request, bytes) else request
        if options := _omit_none(
            candidates=candidates, top_k=top_k, value_per_click=value_per_click, objective=objective
        ):
            is_envelope = not isinstance(request, bytes) and "imp" not in request
            body = {**body, **options} if is_envelope else {"request": body, **options}
        return self._post_json("openrtb", body, OpenRtbResponse)

    def explain(self, fields: Row, *, history: Sequence[Row] | None = None) -> Explanation:
        """Compute each field's contribution. Reading a stored history requires the admin token."""
        body = _omit_none(fields=fields, history=history)
        return self._post_json("explain", body, Explanation, self._admin_headers)

    def feedback(self, events: Sequence[Row]) -> FeedbackResponse:
        """Append events to user histories. Requires the ingest token or the admin token."""
        body = {"events": events}
        return self._post_json("feedback", body, FeedbackResponse, self._admin_headers)

    def outcomes(self, outcomes: Sequence[Row]) -> OutcomesResponse:
        """Report shown rows and positive labels. Requires the ingest token or the admin token."""
        body = {"outcomes": outcomes}
        return self._post_json("outcomes", body, OutcomesResponse, self._admin_headers)

    def model(self) -> ModelInfo:
        """Fetch the live version's metadata."""
        return self._send_request(f"{self._path_prefix}/model", None, ModelInfo)

    def reload(self, version: str | None = None, *, force: bool = False) -> str:
        """Activate `version` (default: the newest) and return it. Requires the admin token.

        Args:
            force: Accept labels or required inputs that differ from the live version's.
        """
        options = {"force": True} if force else {}  # An older service rejects the key.
        return self._update_rollout("reload", version=version, **options)

    def rollback(self) -> str:
        """Activate the previous live version and return it. Requires the admin token."""
        return self._update_rollout("rollback")

    def _update_rollout(self, action: str, **parameters: Any) -> str:
        return self._send_request(
            f"/admin/{action}",
            encode_json({"model": self._model_name, **parameters}),
            _RolloutResponse,
            self._admin_headers,
            timeout=_ROLLOUT_TIMEOUT_SECONDS,
        ).version

    def _post_json(
        self, route: str, body: Any, response_type: type[ResponseT], headers: Mapping[str, str] = {}
    ) -> ResponseT:
        path = f"{self._path_prefix}/{route}"
        return self._send_request(path, encode_json(body), response_type, headers)

    def _send_request(
        self,
        path: str,
        body: bytes | msgspec.Raw | None,
        response_type: type[ResponseT],
        headers: Mapping[str, str] = {},
        **options: Any,
    ) -> ResponseT:
        method, content = ("GET", None) if body is None else ("POST", bytes(body))
        headers = {"accept": _JSON_MEDIA_TYPE, "content-type": _JSON_MEDIA_TYPE, **headers}
        try:
            response = self._http.request(method, path, content=content, headers=headers, **options)
        except httpx.TransportError as error:
            redacted_url = self._http.base_url.copy_with(userinfo=b"")
            raise UnreachableError(f"no response from {redacted_url}: {error}") from None
        if not response.is_success:
            raise _parse_error(response)
        try:
            return msgspec.json.decode(response.content, type=response_type)
        except msgspec.DecodeError as error:
            raise errors.ClickoddsError(f"unexpected response from {path}: {error}") from None
