"""Checking an exported bundle against torch, with the bundle's own table."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clickodds.arrays import Float32Array, Float64Array, Int64Array
from clickodds.errors import BundleError
from clickodds.features.counts import get_group_offsets, pool_counts
from clickodds.features.crosses import CrossHasher
from clickodds.features.encoder import Encoder
from clickodds.features.vocabulary import Vocabulary
from clickodds.history.event_index import HistoryBatch
from clickodds.inference.batches import FeatureBatch
from clickodds.inference.history_inputs import build_sample_history
from clickodds.inference.onnx_session import COUNTS_INPUT, DENSE_INPUT
from clickodds.inference.predictor import Predictor
from clickodds.inference.scorer import SAMPLE_TOLERANCE
from clickodds.inputs.python_reader import read_rows
from clickodds_training.data.batches import RowSource, TrainingBatch
from clickodds_training.data.dataset import EncodedRows
from clickodds_training.data.history_batches import add_history_inputs
from clickodds_training.tuning.trained_model import TrainedModel

VERIFIED_BATCH_SIZES = (1, 2, 7, 64, 1000)


@dataclass(frozen=True)
class _FeatureSource:
    """Rows as a request encodes them. A history model gets the history of a bundle's samples."""

    trained: TrainedModel
    features: FeatureBatch
    table: Float32Array

    def __len__(self) -> int:
        return len(self.features)

    def take(self, indices: Int64Array) -> TrainingBatch:
        schema, ids = self.trained.schema, self.features.ids[indices]
        slot_ids = np.ascontiguousarray(ids[:, : schema.slot_count])
        rows = RowSource(EncodedRows(slot_ids, np.zeros(len(ids), np.float32)), schema)
        batch, ensemble = rows.take(np.arange(len(ids))), self.trained.final_ensemble
        if ensemble.uses_counts:
            batch.tensors[COUNTS_INPUT] = pool_counts(
                self.table, ids, get_group_offsets(schema), ensemble.target_count
            )
        if self.features.dense is not None:
            batch.tensors[DENSE_INPUT] = self.features.dense[indices]
        if not ensemble.history_length:
            return batch
        history, repeats = build_sample_history(schema, ensemble.history_length, ids), 0 * indices
        histories = HistoryBatch(
            history.item_ids, history.item_indices[repeats], history.signals[repeats]
        )
        return add_history_inputs(batch, histories, schema)


def predict_with_torch(
    trained: TrainedModel, table: Float32Array, features: FeatureBatch
) -> Float64Array:
    """Compute the probabilities that a bundle with `table` must give."""
    ids, indices = np.unique(np.append(features.ids, np.int32(0)), return_inverse=True)
    gathered = replace(features, ids=indices[:-1].reshape(features.ids.shape).astype(np.int32))
    ensemble = trained.final_ensemble.with_table(table[ids])
    source = _FeatureSource(trained, gathered, table[ids])
    trained = replace(trained, final_ensemble=ensemble)
    if (effects := trained.dataset.preprocessing.position) and features.dense is not None:
        return trained.predict_probabilities(
            source, effects.get_row_effects(trained.schema, features.dense)
        )
    return trained.predict_probabilities(source)


def build_samples(
    trained: TrainedModel, vocabulary: Vocabulary, table: Float32Array
) -> dict[str, Any]:
    """Pair the sample rows with the probabilities that a loaded bundle must reproduce."""
    dataset, schema = trained.dataset, trained.schema
    encoder = Encoder(schema, dataset.lookup_tables)
    encoded = [encoder.hash_batch(batch) for batch in read_rows(encoder, dataset.sample_rows)]
    hashes, dense = CrossHasher(schema).expand_rows(np.concatenate(encoded))
    ids = vocabulary.lookup_ids(hashes, np.pad(encoder.oov_ids, (0, len(schema.crosses))))
    has_dense = schema.position_field or (trained.final_ensemble.uses_counts and schema.dense_count)
    features = FeatureBatch(ids, dense=dense if has_dense else None)
    return {
        "rows": dataset.sample_rows,
        "probabilities": predict_with_torch(trained, table, features).tolist(),
    }


def verify_export(predictor: Predictor, trained: TrainedModel) -> None:
    """Raise BundleError unless the graph reproduces torch at each of several batch sizes."""
    table, rng = predictor.embedding_table, np.random.default_rng(0)
    for batch_size in VERIFIED_BATCH_SIZES:
        indices = np.arange(batch_size) % len(trained.data.validation)
        cross_ids = rng.integers(
            len(table), size=(batch_size, len(trained.schema.crosses)), dtype=np.int32
        )
        features = FeatureBatch(np.hstack([trained.dataset.validation.ids[indices], cross_ids]))
        if trained.final_ensemble.uses_counts:
            features.dense = trained.data.validation.take(indices).tensors.get(DENSE_INPUT)
        if position := trained.schema.position_field:
            if features.dense is None:
                features.dense = np.empty((batch_size, 1), np.float32)
            values = np.append(np.arange(len(position.positions) + 1), np.nan)
            features.dense[:, trained.schema.position_dense_index] = rng.choice(values, batch_size)
        expected = predict_with_torch(trained, table, features)
        actual = predictor.scorer.predict_samples(table, features.ids, features.dense)
        # The relative bound covers tiny probabilities, for which the absolute one is too loose.
        tolerance = np.minimum(SAMPLE_TOLERANCE, 1e-3 * expected + 1e-12)
        if actual.shape != expected.shape or not (np.abs(actual - expected) <= tolerance).all():
            raise BundleError(f"the exported graph differs from torch in a batch of {batch_size}")
