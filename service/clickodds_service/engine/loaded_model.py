"""One loaded model version: runs the scorer's stages and awaits remote fetches between them."""

import asyncio
from pathlib import Path

import numpy as np

from clickodds.arrays import BoolArray, Float32Array, IdArray
from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.versions import get_metrics_label
from clickodds.errors import TooLargeError, offset_error_rows
from clickodds.history.events import EventChunk
from clickodds.inference.batches import FeatureBatch, ModelInputs, ModelOutputs
from clickodds.inference.explainer import Explainer
from clickodds.inference.scorer import INFERENCE_CHUNK_SIZE, Scorer, split_batch
from clickodds.schema.explanation import Explanation
from clickodds.schema.log_columns import REQUEST_ID
from clickodds_service.engine.forward_batching import MAX_MERGED_REQUEST_ROWS, ForwardQueue
from clickodds_service.engine.history_lookup import HistoryLookup
from clickodds_service.engine.request import InferenceRequest, check_deadline
from clickodds_service.observability.metrics import VersionMetrics
from clickodds_service.outcomes.rows.packer import has_request_id
from clickodds_service.repository.embedding_store import EmbeddingStore
from clickodds_service.settings import Settings

_HEAP_WARM_UP_BYTES = 4 << 20


class LoadedModel:
    """Holds no reference cycle, so it is unloaded as soon as its last reference is dropped."""

    def __init__(
        self,
        bundle: Bundle,
        embedding_store: EmbeddingStore,
        model_name: str,
        settings: Settings,
        counters_directory: Path,
        related_model: "LoadedModel | None" = None,
    ) -> None:
        """Load, verify and warm up the model. Blocks, so call it off the event loop.

        Args:
            related_model: A version of the same origin, whose unchanged parts are shared.
        """
        self.bundle = bundle
        self.manifest = bundle.manifest
        self.version = bundle.manifest.version
        self.labels = bundle.manifest.labels
        scorer = related_model.scorer.derive_scorer(bundle) if related_model else Scorer(bundle)
        self.scorer: Scorer = scorer
        self.encoder = scorer.input_encoder
        self.embedding_store = embedding_store
        self.metrics_label: str = get_metrics_label(self.version)
        self.metrics: VersionMetrics = (
            related_model.metrics
            if related_model and related_model.metrics_label == self.metrics_label
            else VersionMetrics(counters_directory, model_name, bundle.manifest)
        )
        self._max_rows = settings.max_rows
        self._reads_request_id = REQUEST_ID in self.encoder.schema.columns

        sample_ids = scorer.encode_samples()
        scorer.verify_samples(*embedding_store.warm_up(sample_ids), embedding_store.tolerance)
        no_hashes = scorer.encoder.missing_hashes[None][:0]
        scorer.encoder.count_unseen_and_missing(
            no_hashes, sample_ids[:0], self.metrics.field_counts
        )
        self.metrics.warm_up()
        # Freeing a block of this size raises glibc's trim threshold to twice that. Otherwise it may
        # return a batch's buffers to the kernel after each request, which costs 10% in page faults.
        np.empty(_HEAP_WARM_UP_BYTES, np.uint8)
        if self.manifest.inputs.openrtb:
            self.encoder.openrtb_reader.warm_up()
        self.history: HistoryLookup | None = None
        if scorer.history is not None:
            store = related_model.history.store if related_model and related_model.history else None
            self.history = HistoryLookup(
                scorer.history, embedding_store, model_name, self.version, settings, store
            )

    async def predict(self, request: InferenceRequest, queue: ForwardQueue) -> ModelOutputs:
        """Score a request, yielding to the event loop between the chunks of a large one."""
        inline_events = self._read_inline_history(request)
        features = await self.encode(request)
        row_count = len(features.ids)
        if not row_count:
            return ModelOutputs.concatenate([], len(self.labels))
        table, ids = await self.embedding_store.fetch_embeddings(features.ids)
        if self.history is None and row_count <= INFERENCE_CHUNK_SIZE:
            check_deadline(request.deadline)
            inputs = self.scorer.build_inputs(table, ids, None, features.dense)
            if request.is_micro_batch or row_count > MAX_MERGED_REQUEST_ROWS:
                return self._forward(inputs)
            return await queue.run_forward(self._forward, inputs, row_count)
        return await self._predict_in_chunks(features, table, ids, inline_events, request.deadline)

    async def _predict_in_chunks(
        self,
        features: FeatureBatch,
        table: Float32Array,
        ids: IdArray,
        inline_events: list[EventChunk] | None,
        deadline: float,
    ) -> ModelOutputs:
        """`ids` is `features.ids` as indices into `table`. Equal queries share one fetch."""
        chunks: list[ModelOutputs] = []
        history_tensors = last_query = None
        for rows, query in split_batch(features):
            if chunks or self.history is None:
                await asyncio.sleep(0)
            if self.history is not None and query is not None and query != last_query:
                events = await self.history.fetch_events(query, inline_events)
                histories = self.history.gather_histories(*events)
                history_tensors, last_query = await self.history.fetch_tensors(histories), query
            check_deadline(deadline)
            inputs = self.scorer.build_inputs(
                table, ids[rows], history_tensors, features.get_dense(rows)
            )
            chunks.append(self.scorer.forward(inputs))
        outputs = ModelOutputs.concatenate(chunks)
        self.metrics.record_batch(outputs)
        return outputs

    async def encode(self, request: InferenceRequest) -> FeatureBatch:
        """Encode all rows and record the field metrics. Raises InputError for an invalid row."""
        batches: list[FeatureBatch] = []
        field_counts = None if request.is_counted else self.metrics.field_counts
        request.has_request_ids |= self._reads_request_id
        row_offset = 0
        for raw_batch, context in request.rows(self.encoder):
            row_count = len(raw_batch.spans)
            if row_offset + row_count > self._max_rows:
                raise TooLargeError(f"a request may contain at most {self._max_rows} rows")
            check_deadline(request.deadline)
            if batches:
                await asyncio.sleep(0)
                with offset_error_rows(row_offset):
                    batches.append(self.scorer.encode(raw_batch, context, field_counts))
            else:  # Most requests have one chunk, and a context manager costs microseconds.
                batches.append(self.scorer.encode(raw_batch, context, field_counts))
            unknown_count = len(raw_batch.unknown_columns)
            if context is not None:
                unknown_count += len(context.unknown_columns)
            if unknown_count and not request.is_counted:
                self.metrics.unknown_columns[0] += unknown_count
            if unknown_count and not request.has_request_ids:
                request.has_request_ids = has_request_id(raw_batch) or has_request_id(context)
            row_offset += row_count
        if not batches:
            return FeatureBatch(self.scorer.encode_samples()[:0])
        return FeatureBatch.concatenate(batches)

    def get_cached_mask(self, features: FeatureBatch) -> BoolArray:
        """Return which rows can be scored without a call to a remote store."""
        if self.history is not None:
            return np.zeros(len(features), np.bool_)
        return self.embedding_store.get_cached_mask(features.ids)

    async def explain(self, request: InferenceRequest) -> Explanation:
        """Explain a one-row request, without recording metrics."""
        ((raw_batch, _),) = request.rows(self.encoder)
        explainer, history_tensors = Explainer(self.scorer, raw_batch), None
        if self.history is not None and explainer.history_query is not None:
            inline_events = self._read_inline_history(request)
            events = await self.history.fetch_events(explainer.history_query, inline_events)
            histories = explainer.select_history(*events)
            history_tensors = await self.history.fetch_tensors(histories)
        table, ids = await self.embedding_store.fetch_embeddings(explainer.ids)
        # About 2,000 coalitions are scored, which must not block the event loop.
        return await asyncio.to_thread(explainer.explain, table, ids, history_tensors)

    def _read_inline_history(self, request: InferenceRequest) -> list[EventChunk] | None:
        if self.history is None or request.inline_history is None:
            return None
        return request.inline_history(self.history.event_reader)

    def _forward(self, inputs: ModelInputs) -> ModelOutputs:
        outputs = self.scorer.forward(inputs)
        self.metrics.record_batch(outputs)
        return outputs
