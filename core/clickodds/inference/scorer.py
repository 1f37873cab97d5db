"""The encode, look-up and forward stages of inference, shared by all callers.

The stages are synchronous and take the embedding table as an argument, so that the service can
fetch embeddings and histories from a remote store between them.
"""

import copy
import math
from collections.abc import Iterator
from typing import Self

import msgspec
import numpy as np

from clickodds.arrays import Float32Array, Float64Array, HashArray, IdArray
from clickodds.artifacts.bundle import NETWORK_FILE, RANKING_FILE, SAMPLES_FILE, Bundle
from clickodds.errors import BundleError, ClickoddsError
from clickodds.features.counts import get_group_offsets, pool_counts
from clickodds.features.crosses import CrossHasher
from clickodds.features.encoder import Encoder
from clickodds.features.pooling import EmbeddingPooler
from clickodds.history.event_index import EventIndex
from clickodds.history.events import HistoryQuery
from clickodds.inference.batches import FeatureBatch, ModelInputs, ModelOutputs, NamedTensors
from clickodds.inference.history_inputs import (
    HISTORY_CHUNK_SIZE,
    SIGNALS_INPUT,
    HistoryEncoder,
    build_sample_history,
)
from clickodds.inference.onnx_session import (
    COUNTS_INPUT,
    DENSE_INPUT,
    EMBEDDINGS_INPUT,
    OnnxSession,
)
from clickodds.inference.shared_context import MIN_SHARED_CONTEXT_ROWS, SharedContextSession
from clickodds.inputs.raw_batch import RawBatch

INFERENCE_CHUNK_SIZE = 512
"""Rows per forward pass: enough to amortize the call overhead, few enough for the CPU cache."""
SAMPLE_TOLERANCE = 1e-5


class _Samples(msgspec.Struct):
    rows: list[msgspec.Raw]
    probabilities: list[float | list[float]]


def split_batch(features: FeatureBatch) -> Iterator[tuple[slice, HistoryQuery | None]]:
    """Yield the rows and the history query of each forward pass.

    Rows that share a history get a one-row query, so its keys and values are computed once.
    """
    query = features.history_query
    for start in range(0, len(features), INFERENCE_CHUNK_SIZE):
        end = min(start + INFERENCE_CHUNK_SIZE, len(features))
        if query is None:
            yield slice(start, end), None
        elif query[start:end].is_uniform():
            yield slice(start, end), query[start : start + 1]
        else:
            for offset in range(start, end, HISTORY_CHUNK_SIZE):
                rows = slice(offset, offset + HISTORY_CHUNK_SIZE)
                yield rows, query[rows]


class Scorer:
    """A model without its embedding table, which may be in a file or in Redis."""

    def __init__(self, bundle: Bundle) -> None:
        self.manifest = manifest = bundle.manifest
        self.labels = manifest.labels
        lookup_tables = bundle.load_lookup_tables()
        self.vocabulary = bundle.load_vocabulary()
        self.encoder = Encoder(manifest.inputs, lookup_tables)
        """Encodes the model's fields."""
        self.history = (
            HistoryEncoder(manifest, self.vocabulary, lookup_tables)
            if manifest.history_length
            else None
        )
        self.input_encoder = self.history.query_reader.encoder if self.history else self.encoder
        """Decodes the rows for `encode`: the fields, and for a history model the user and time."""
        schema, table = manifest.inputs, manifest.table
        self._pool = EmbeddingPooler(schema, table.layout, table.count_columns)
        self._cross_hasher = CrossHasher(schema) if schema.crosses or schema.dense_count else None
        self.oov_ids: IdArray = np.pad(self.encoder.oov_ids, (0, len(schema.crosses)))
        """For each slot and cross, the id of an unknown hash."""
        self._count_targets, self._group_offsets = (
            table.count_columns // 2,
            get_group_offsets(schema),
        )
        self._load_graphs(bundle)
        self.has_dense = DENSE_INPUT in self.session.input_names
        self._load_samples(bundle)

    def derive_scorer(self, bundle: Bundle) -> Self:
        """Load another version of the same origin, sharing the encoders and unchanged graphs."""
        scorer = copy.copy(self)
        scorer.manifest, scorer.vocabulary = bundle.manifest, bundle.load_vocabulary()
        if self.history is not None:
            scorer.history = self.history.with_vocabulary(scorer.vocabulary)
        files, previous_files = bundle.manifest.files, self.manifest.files
        if any(
            files.get(name) != previous_files.get(name) for name in (NETWORK_FILE, RANKING_FILE)
        ):
            scorer._load_graphs(bundle)
        scorer._load_samples(bundle)
        return scorer

    def with_network(self, network: bytes) -> Self:
        """Return a scorer that runs another serialized graph with the same inputs."""
        scorer = copy.copy(self)
        scorer.session, scorer._shared_context = OnnxSession(network), None
        return scorer

    def _load_graphs(self, bundle: Bundle) -> None:
        manifest = bundle.manifest
        self.session = OnnxSession(bundle.path / NETWORK_FILE)
        self._shared_context = None
        if RANKING_FILE in manifest.files:
            self._shared_context = SharedContextSession(bundle.path / RANKING_FILE, manifest.inputs)

    def _load_samples(self, bundle: Bundle) -> None:
        samples_json = (bundle.path / SAMPLES_FILE).read_bytes()
        samples = msgspec.json.decode(samples_json, type=_Samples)
        self._samples = self.encode(self.input_encoder.json_reader.read_objects(samples.rows))
        self._sample_probabilities = samples.probabilities

    def encode(
        self,
        raw_batch: RawBatch,
        context: RawBatch | None = None,
        field_counts: Float64Array | None = None,
    ) -> FeatureBatch:
        """Validate and encode rows that were decoded for `input_encoder`.

        Args:
            context: One row that supplies the values absent from `raw_batch`.
            field_counts: [field_count, 2], incremented by the unseen and missing value counts.
        """
        hashes, dense, query = self.hash_rows(raw_batch, context)
        ids = self.vocabulary.lookup_ids(hashes, self.oov_ids)
        if field_counts is not None:
            self.encoder.count_unseen_and_missing(hashes, ids, field_counts)
        return FeatureBatch(ids, query, dense)

    def hash_rows(
        self, raw_batch: RawBatch, context: RawBatch | None = None
    ) -> tuple[HashArray, Float32Array | None, HistoryQuery | None]:
        """The part of `encode` that does not depend on the vocabulary."""
        query = None
        if self.history is None:
            hashes = self.encoder.validate_and_hash(raw_batch, context)
        else:
            hashes, query = self.history.query_reader.read_rows(raw_batch, context)
        dense = None
        if self._cross_hasher is not None:
            hashes, dense = self._cross_hasher.expand_rows(hashes)
        return hashes, dense if self.has_dense else None, query

    def build_inputs(
        self,
        embedding_table: Float32Array,
        ids: IdArray,
        history_tensors: NamedTensors | None = None,
        dense: Float32Array | None = None,
    ) -> ModelInputs:
        """Look up and pool the embeddings of one chunk of rows.

        Args:
            embedding_table: The full table or a gathered subset, [id_count, embedding_dim].
            ids: `FeatureBatch.ids`, as indices into `embedding_table`. Index 0 is padding.
            history_tensors: For a history model: one history for all rows, or one per row.
            dense: `FeatureBatch.dense`.
        """
        if ids.shape[1] != len(self.oov_ids):  # The kernels check no bounds.
            raise ValueError(f"ids has {ids.shape[1]} columns; expected {len(self.oov_ids)}")
        tensors = {EMBEDDINGS_INPUT: self._pool(embedding_table, ids)}
        if self._count_targets:
            tensors[COUNTS_INPUT] = pool_counts(
                embedding_table, ids, self._group_offsets, self._count_targets
            )
        if dense is not None:
            tensors[DENSE_INPUT] = dense
        if history_tensors is None:
            return ModelInputs(tensors, ids)
        history_count = len(history_tensors[SIGNALS_INPUT])
        by_history = {
            name: tensor.reshape(history_count, -1, *tensor.shape[1:])
            for name, tensor in tensors.items()
        }
        return ModelInputs(by_history | history_tensors)

    def forward(self, inputs: ModelInputs) -> ModelOutputs:
        """Run the network. Raises ClickoddsError if a probability is NaN."""
        ids, probabilities = inputs.ids, None
        if self._shared_context and ids is not None and len(ids) >= MIN_SHARED_CONTEXT_ROWS:
            probabilities = self._shared_context.run(inputs.tensors, ids)
        if probabilities is None:
            probabilities = self.session.run(inputs.tensors)
        values = probabilities if probabilities.ndim == 1 else probabilities.ravel()
        if math.isnan(values.dot(values)):
            raise ClickoddsError("the model returned a probability that is not a number")
        return ModelOutputs.from_tensor(probabilities)

    def predict(
        self,
        embedding_table: Float32Array,
        features: FeatureBatch,
        event_index: EventIndex | None = None,
    ) -> ModelOutputs:
        """Run the look-up and forward stages in chunks, with the full table in memory.

        Args:
            event_index: The users' events. Required for a history model.
        """
        outputs = []
        for rows, query in split_batch(features):
            history_tensors = None
            if query is not None:
                assert self.history is not None and event_index is not None
                histories = self.history.gather_histories(event_index, query)
                history_tensors = self.history.build_tensors(
                    embedding_table, histories.item_ids, histories
                )
            inputs = self.build_inputs(
                embedding_table, features.ids[rows], history_tensors, features.get_dense(rows)
            )
            outputs.append(self.forward(inputs))
        return ModelOutputs.concatenate(outputs, len(self.labels))

    def predict_probabilities(
        self,
        embedding_table: Float32Array,
        ids: IdArray,
        history_tensors: NamedTensors | None = None,
        dense: Float32Array | None = None,
    ) -> Float32Array:
        """Like `predict`, for a table that may be a subset and one history common to all rows.

        Returns [row_count] for one target, and [row_count, target_count] for several.
        """
        features = FeatureBatch(ids, dense=dense)
        outputs = [
            self.forward(
                self.build_inputs(
                    embedding_table, ids[rows], history_tensors, features.get_dense(rows)
                )
            )
            for rows, _ in split_batch(features)
        ]
        return ModelOutputs.concatenate(outputs, len(self.labels)).tensor

    def encode_samples(self) -> IdArray:
        """Return the ids of the sample requests stored in the bundle."""
        return self._samples.ids

    def predict_samples(
        self, embedding_table: Float32Array, ids: IdArray, dense: Float32Array | None = None
    ) -> Float32Array:
        """Like `predict_probabilities`, with a synthetic history if the model reads one."""
        history_tensors = None
        if self.history is not None:
            sample = build_sample_history(self.manifest.inputs, self.history.length, ids)
            history_tensors = self.history.build_tensors(embedding_table, sample.item_ids, sample)
        return self.predict_probabilities(embedding_table, ids, history_tensors, dense)

    def predict_stored_samples(self, embedding_table: Float32Array) -> Float32Array:
        """Score the bundle's sample requests with the full table."""
        return self.predict_samples(embedding_table, self._samples.ids, self._samples.dense)

    def verify_samples(
        self, embedding_table: Float32Array, ids: IdArray, tolerance: float = SAMPLE_TOLERANCE
    ) -> None:
        """Raise BundleError unless the samples' probabilities match those stored at export."""
        probabilities = self.predict_samples(embedding_table, ids, self._samples.dense)
        if probabilities.size != len(ids) * len(self.labels):
            raise BundleError(
                f"version {self.manifest.version} has {len(self.labels)} targets, but its graph "
                f"returns the shape {probabilities.shape} for {len(ids)} rows"
            )
        max_error = np.abs(probabilities - self._sample_probabilities).max()
        if self._shared_context:
            candidates = self._shared_context.build_sample_candidates(ids)
            dense = self._samples.dense
            if dense is not None:
                dense = np.resize(dense, (len(candidates), dense.shape[1]))
            inputs = self.build_inputs(embedding_table, candidates, dense=dense)
            difference = self.forward(inputs).tensor - self.session.run(inputs.tensors)
            max_error = np.maximum(max_error, np.abs(difference).max())
        if not max_error <= tolerance:
            raise BundleError(
                f"version {self.manifest.version} failed sample verification: "
                f"maximum absolute error {max_error:.2g}, tolerance {tolerance:.2g}"
            )
