"""The predict endpoint, which decodes and scores concurrent one-row requests as one batch.

A request gets a callback instead of a task or a future, which would cost more than its score.
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from time import perf_counter

import msgspec
import numpy as np

from clickodds.errors import ConflictError, InputError, UnavailableError
from clickodds.inference.batches import FeatureBatch
from clickodds.inference.scorer import INFERENCE_CHUNK_SIZE
from clickodds_service.codecs.json_rows import (
    create_object_source,
    decode_batchable_row,
    select_source_rows,
)
from clickodds_service.codecs.probabilities import encode_predict_responses
from clickodds_service.codecs.responses import JSON_HEADERS, ResponseCallback
from clickodds_service.engine.canary import CanaryRouter
from clickodds_service.engine.inference_engine import InferenceEngine
from clickodds_service.engine.loaded_model import LoadedModel
from clickodds_service.engine.micro_batcher import MicroBatcher
from clickodds_service.engine.request import InferenceRequest, RowSource
from clickodds_service.history.store import HistoryLostError
from clickodds_service.http.endpoint import Endpoint, Route
from clickodds_service.worker import Worker

# A larger body is handled individually, so that admission control counts its bytes.
_MAX_BATCHED_BODY_BYTES = 16_384

_PendingRequest = tuple[msgspec.Raw, ResponseCallback, float]
"""The row, the callback and the arrival time."""


def _encode_rows(batch: Sequence[_PendingRequest], model: LoadedModel) -> FeatureBatch:
    """Encode without recording metrics, to find the cause of a failure."""
    rows = [pending[0] for pending in batch]
    return model.scorer.encode(model.encoder.json_reader.read_objects(rows))


class BatchingEndpoint(Endpoint):
    """Batches small, valid bodies without a history. Others go to the route's handler."""

    def __init__(self, route: Route, worker: Worker, engine: InferenceEngine) -> None:
        super().__init__(route, worker, engine)
        max_rows = min(INFERENCE_CHUNK_SIZE, worker.settings.max_rows)
        self._batcher = MicroBatcher(self._process_batch, max_rows)

    def submit_request(
        self, body: bytes, headers: Mapping[str, str], respond: ResponseCallback
    ) -> None:
        admission = self.admission_controller
        if (
            self.engine.deployment is None
            or len(body) > _MAX_BATCHED_BODY_BYTES
            or admission.available_requests <= 0
            or (row := decode_batchable_row(body)) is None
        ):
            super().submit_request(body, headers, respond)
            return
        admission.available_requests -= 1
        self._batcher.submit((row, respond, perf_counter()))

    async def _process_batch(self, batch: list[_PendingRequest]) -> None:
        deployment = self.engine.get_deployment()
        if deployment.canary is None:
            await self._predict(batch, deployment.live)
        else:
            await self._split_traffic(batch, deployment.canary, deployment.live)
        self.admission_controller.available_requests += len(batch)

    def _create_source(self, batch: Sequence[_PendingRequest]) -> RowSource:
        return create_object_source([pending[0] for pending in batch], self.engine.column_union)

    async def _split_traffic(
        self, batch: list[_PendingRequest], canary: CanaryRouter, live: LoadedModel
    ) -> None:
        source = self._create_source(batch)
        is_decoded = canary.sticky_encoder is not None
        try:
            canary_mask = canary.select_rows(source, len(batch))
        except InputError:
            is_decoded = False
            sources = (self._create_source([pending]) for pending in batch)
            canary_mask = np.array([canary.selects_request(rows) for rows in sources])
        for model, mask in ((canary.model, canary_mask), (live, ~canary_mask)):
            if requests := list(compress(batch, mask)):
                rows = select_source_rows(source, mask) if is_decoded else None
                await self._predict(requests, model, rows)

    async def _predict(
        self,
        batch: list[_PendingRequest],
        model: LoadedModel,
        rows: RowSource | None = None,
        *,
        is_counted: bool = False,
    ) -> None:
        request = InferenceRequest(
            rows or self._create_source(batch), is_micro_batch=True, is_counted=is_counted
        )
        try:
            outputs, _ = await self.engine.predict(request, model)
        except InputError as error:
            if len(batch) == 1 and rows is None:
                error.row = None
                self._reject_all(batch, error)
            else:
                await self._retry_valid_rows(batch, model)
        except (ConflictError, HistoryLostError) as error:
            if len(batch) == 1:
                self._reject_all(batch, error)
                return
            # One user's stored history is unreadable or lost, which must not fail the other users.
            for pending in batch:
                await self._predict([pending], model, is_counted=True)
        except UnavailableError as error:
            if is_counted:
                self._reject_all(batch, error)
            else:
                await self._retry_cached_rows(batch, model, error)
        except Exception as error:
            self._reject_all(batch, error)
        else:
            bodies = encode_predict_responses(outputs, model.version, model.labels)
            for pending, body in zip(batch, bodies, strict=True):
                pending[1](200, body, JSON_HEADERS)
            # Every request's latency is measured from the first arrival.
            self.metrics.record_request(200, perf_counter() - batch[0][2], len(batch))

    async def _retry_valid_rows(self, batch: list[_PendingRequest], model: LoadedModel) -> None:
        """Reject each invalid request with its own error, and score the others."""
        valid = []
        for pending in batch:
            try:
                _encode_rows([pending], model)
            except InputError as error:
                error.row = None
                self._reject_all([pending], error)
            else:
                valid.append(pending)
        if len(valid) == len(batch):  # The rows exceed a per-request limit only in combination.
            for pending in valid:
                await self._predict([pending], model)
        elif valid:
            await self._predict(valid, model)

    async def _retry_cached_rows(
        self, batch: list[_PendingRequest], model: LoadedModel, error: UnavailableError
    ) -> None:
        """While a remote store is unavailable, score the rows that do not depend on it."""
        cached_mask = model.get_cached_mask(_encode_rows(batch, model))
        self._reject_all(list(compress(batch, ~cached_mask)), error)
        if cached := list(compress(batch, cached_mask)):
            await self._predict(cached, model, is_counted=True)

    def _reject_all(self, batch: Sequence[_PendingRequest], error: Exception) -> None:
        for _, respond, received_at in batch:
            respond(*self.reject_request(error, received_at))
