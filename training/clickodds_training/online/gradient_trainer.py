"""Online gradient steps for the embeddings and the network of a trained ensemble."""

import io
import logging

import numpy as np
import onnx
import torch
from torch import Tensor

from clickodds.arrays import Float32Array, Float64Array, IdArray
from clickodds.artifacts.bundle import NETWORK_FILE, RANKING_FILE, Bundle
from clickodds.features.pooling import EmbeddingPooler
from clickodds.inference.onnx_session import (
    COUNTS_INPUT,
    DENSE_INPUT,
    EMBEDDINGS_INPUT,
    OnnxSession,
)
from clickodds.learning.delta_writer import LEARNER_FILE
from clickodds.learning.events import LabelEvents
from clickodds.learning.state import LearnerState
from clickodds_training.export.module import ExportModule, create_position_layer
from clickodds_training.export.ranking_graph import build_ranking_graph
from clickodds_training.io.stored_weights import load_id_counts
from clickodds_training.online.network_patch import InitializerMap
from clickodds_training.optim import kernels
from clickodds_training.trainer.thread_count import limit_thread_count
from clickodds_training.trainer.warm_start import load_ensemble

BATCH_SIZE = 128
NETWORK_LEARNING_RATE = 2e-4
# The precision of a new value's effect on the logit. Counts, if present, learn most of that effect.
PRIOR_PRECISION, PRIOR_PRECISION_WITH_COUNTS = 8.0, 128.0
MAX_PRECISION = 4000.0
"""Frequent values keep following drift."""
_MOMENT_DECAY = 0.98
_MAX_EXPORT_ERROR = 1e-4
logger = logging.getLogger(__name__)


class TorchTrainer:
    """Adam for the network, and for each embedding an approximate Newton step on its logit."""

    def __init__(self, bundle: Bundle) -> None:
        self._manifest = manifest = bundle.manifest
        calibrations = [target.calibration for target in manifest.all_targets]
        # Without `funnel`, the module returns each stage's conditional probability.
        position = create_position_layer(manifest.inputs, manifest.reading)
        self._module = ExportModule(load_ensemble(bundle), calibrations, position=position)
        self._module.requires_grad_(False)
        shifts = torch.tensor(LearnerState.from_manifest(manifest).shifts)
        self._trained_offsets = self._module.offsets + shifts
        parameters = dict(self._module.models.named_parameters())
        self._initializers = InitializerMap(
            onnx.load(bundle.path / NETWORK_FILE),
            {name: parameter.numpy() for name, parameter in parameters.items()},
        )
        self._parameters = {name: parameters[name] for name in self._initializers.parameter_names}
        self._optimizer = torch.optim.Adam(
            [{"params": list(self._parameters.values())}], NETWORK_LEARNING_RATE, fused=True
        )
        self._accepted_values = {name: each.clone() for name, each in self._parameters.items()}
        self._is_network_frozen = False
        table = manifest.table
        self._pool = EmbeddingPooler(manifest.inputs, table.layout, table.count_columns)
        self._slot_offsets = np.array(manifest.inputs.slot_offsets, np.int64)
        self._prior = PRIOR_PRECISION_WITH_COUNTS if table.count_columns else PRIOR_PRECISION
        self._id_counts = load_id_counts(bundle)
        self._index_by_id = np.empty(0, np.int32)
        self._moments: Float64Array | float = 0.0
        self._last_inputs: dict[str, Tensor] = {}

    @limit_thread_count(1)
    def train_rows(
        self,
        table: Float32Array,
        ids: IdArray,
        rows: LabelEvents,
        shifts: Float64Array,
        update_network: bool,
    ) -> None:
        if len(table) != len(self._index_by_id):
            self._id_counts = np.pad(self._id_counts, (0, len(table) - len(self._id_counts)))
            self._index_by_id = np.full(len(table), -1, np.int32)
        self._module.offsets = self._trained_offsets - torch.from_numpy(shifts).float()
        for parameter in self._parameters.values():
            parameter.requires_grad_(update_network and not self._is_network_frozen)
        mean_weight = max(rows.weights[:, 0].mean(), 1.0)
        increments = torch.from_numpy(rows.increments / mean_weight).float()
        slot_ids = np.ascontiguousarray(ids[:, : self._slot_offsets[-1]])
        for start in range(0, len(rows), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            arrays = {EMBEDDINGS_INPUT: self._pool(table, slot_ids[batch])}
            for name, array in ((COUNTS_INPUT, rows.counts), (DENSE_INPUT, rows.dense)):
                if array is not None:
                    arrays[name] = array[batch]
            self._last_inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
            self._train_batch(table, slot_ids[batch], increments[batch])

    @torch.no_grad()
    def export_network(self, network: bytes) -> dict[str, bytes]:
        model = self._patch_network(network)
        arrays = {name: tensor.detach().numpy() for name, tensor in self._last_inputs.items()}
        expected = self._module(**self._last_inputs).reshape(len(arrays[EMBEDDINGS_INPUT]), -1)
        expected = expected.cumprod(1) if self._manifest.funnel else expected
        actual = OnnxSession(model.SerializeToString()).run(arrays).reshape(expected.shape)
        if not (error := np.abs(actual - expected.numpy()).max()) <= _MAX_EXPORT_ERROR:
            logger.warning("the network stays frozen: its graph differs from torch by %g", error)
            self._is_network_frozen = True
            self.commit_network(is_accepted=False)
            model = self._patch_network(network)
        np.savez(stream := io.BytesIO(), allow_pickle=False, **self._get_arrays())
        files = {NETWORK_FILE: model.SerializeToString(), LEARNER_FILE: stream.getvalue()}
        if ranking_model := build_ranking_graph(model):
            files[RANKING_FILE] = ranking_model.SerializeToString()
        return files

    @torch.no_grad()
    def commit_network(self, is_accepted: bool) -> None:
        for name, parameter in self._parameters.items():
            if is_accepted:
                self._accepted_values[name].copy_(parameter)
            else:
                parameter.copy_(self._accepted_values[name])
        if not is_accepted:
            self._optimizer.state.clear()

    def _get_arrays(self) -> dict[str, Float32Array]:
        return {name: each.detach().numpy() for name, each in self._parameters.items()}

    def _patch_network(self, network: bytes) -> onnx.ModelProto:
        model = onnx.load_from_string(network)
        self._initializers.write_parameters(model, self._get_arrays())
        return model

    def _train_batch(self, table: Float32Array, ids: IdArray, increments: Tensor) -> None:
        embeddings = self._last_inputs[EMBEDDINGS_INPUT].requires_grad_()
        probabilities = self._module(**self._last_inputs).reshape(len(ids), -1)
        negatives, positives = increments.unbind(1)
        clipped = probabilities.clamp(1e-12, 1 - 1e-7)
        self._optimizer.zero_grad()
        (-positives * clipped.log() - negatives * (-clipped).log1p()).sum().backward()
        assert embeddings.grad is not None
        if not (gradients := embeddings.grad).isfinite().all():
            return
        self._optimizer.step()
        rates, weights = probabilities.detach(), negatives + positives
        totals = [len(ids), (weights * rates * (1 - rates)).sum().item()]
        totals.append((weights * rates - positives).square().sum().item())
        moments = np.concatenate([totals, gradients.square().sum((0, 2)).numpy()])
        self._moments = moments = _MOMENT_DECAY * self._moments + moments
        # The squared norm of each field's derivative of the logit.
        sensitivities = moments[3:] / max(moments[2], 1e-30)
        divisors = np.maximum(sensitivities, sensitivities.mean() + 1e-12).astype(np.float32)
        self._update_embeddings(
            table, ids, gradients.numpy() / divisors[:, None], moments[1] / moments[0]
        )

    def _update_embeddings(
        self, table: Float32Array, ids: IdArray, gradients: Float32Array, curvature: float
    ) -> None:
        dim = gradients.shape[2]
        unique_ids, sums = np.empty(ids.size, np.int32), np.empty((ids.size, dim + 1), np.float32)
        count = kernels.accumulate_gradients(
            ids, self._slot_offsets, gradients, self._index_by_id, unique_ids, sums, 0
        )
        unique_ids, sums = unique_ids[:count], sums[:count]
        self._index_by_id[unique_ids] = -1
        self._id_counts[unique_ids] += sums[:, dim]
        precisions = np.minimum(
            self._prior + curvature * self._id_counts[unique_ids], MAX_PRECISION
        )
        table[unique_ids, :dim] -= sums[:, :dim] / precisions[:, None]
