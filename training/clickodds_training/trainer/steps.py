"""Training steps: autograd for any network, and a compiled kernel for LR and FM."""

from typing import Any, Protocol

import numpy as np
import torch

from clickodds.arrays import Int64Array
from clickodds.inference.onnx_session import EMBEDDINGS_INPUT
from clickodds_training.data.batches import TrainingBatch
from clickodds_training.data.training_data import TrainingData
from clickodds_training.models.registry import SHALLOW_MODELS
from clickodds_training.models.state import ModelState
from clickodds_training.optim import kernels
from clickodds_training.optim.adagrad import CompiledRowAdagrad, RowAdagrad
from clickodds_training.optim.weighted_pooling import WeightedPoolingOptimizer
from clickodds_training.trainer.context import TrainerContext
from clickodds_training.trainer.objective import compute_batch_loss

# Below this batch size, a second thread and bfloat16 cost more time than they save.
LARGE_BATCH_SIZE = 1024
# A network learns main effects first, and its loss may plateau before it learns interactions.
MIN_NETWORK_STEPS = 100


class TrainStep(Protocol):
    batch_size: int
    thread_count: int
    min_rows: int
    """The number of rows to train on before early stopping may end the fit."""

    def train_batch(self, row_indices: Int64Array, rng: np.random.Generator) -> float:
        """Update the model from these training rows, and return the sum of their losses."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def create_train_step(state: ModelState, data: TrainingData, context: TrainerContext) -> TrainStep:
    if state.hyperparameters.model in SHALLOW_MODELS:
        return ShallowTrainStep(state, data)
    return NetworkTrainStep(state, data, context)


def _load_batch(
    data: TrainingData, row_indices: Int64Array, dropout_rate: float, rng: np.random.Generator
) -> TrainingBatch:
    batch = data.train.take(row_indices)
    batch.apply_feature_dropout(dropout_rate, data.base_rates, rng)
    batch.target_weights[:] /= data.loss_divisors
    return batch


class ShallowTrainStep:
    """Per-row Adagrad on the CPU. It is fast enough that processes do not split the rows."""

    batch_size = 16384
    thread_count = 1
    min_rows = 0

    def __init__(self, state: ModelState, data: TrainingData) -> None:
        self._state, self._data = state, data
        config, model, id_counts = state.hyperparameters, state.model, data.total_id_counts
        initial_accumulator = config.damping * data.accumulator_scale
        self._optimizer_state = np.empty((len(id_counts), 4), np.float32)
        self._optimizer_state[:, kernels.LINEAR_ACCUMULATOR] = initial_accumulator
        self._optimizer_state[:, kernels.FACTOR_ACCUMULATOR] = initial_accumulator / 10
        self._optimizer_state[:, kernels.LINEAR_L2] = config.linear_prior / id_counts
        self._optimizer_state[:, kernels.FACTOR_L2] = config.fm_l2 + config.fm_prior / id_counts
        self._pooled = np.empty((model.field_count + 1, model.embedding_dim), np.float32)
        self._pooling_weights = np.empty(model.field_count, np.float32)

    def train_batch(self, row_indices: Int64Array, rng: np.random.Generator) -> float:
        config = self._state.hyperparameters
        batch = _load_batch(self._data, row_indices, config.unknown_rate, rng)
        lookup = batch.lookups[EMBEDDINGS_INPUT]
        return kernels.train_fm(
            self._state.embedding_table.numpy(),
            self._optimizer_state,
            self._state.model.bias.detach().numpy(),
            lookup.ids,
            lookup.slot_offsets,
            batch.labels,
            batch.weights,
            np.float32(config.fm_rate),
            self._pooled,
            self._pooling_weights,
        )

    def state_dict(self) -> dict[str, Any]:
        return {"sparse": torch.from_numpy(self._optimizer_state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer_state[:] = state["sparse"].numpy()


class NetworkTrainStep:
    """AdamW for the dense parameters, and row-wise Adagrad for the embeddings of a batch."""

    def __init__(self, state: ModelState, data: TrainingData, context: TrainerContext) -> None:
        self._state, self._data, self._distributed = state, data, context.distributed
        config, table = state.hyperparameters, state.embedding_table
        self.batch_size = config.batch_size or get_default_batch_size(len(data.train))
        self.min_rows = MIN_NETWORK_STEPS * self.batch_size
        is_large_batch = self.batch_size >= LARGE_BATCH_SIZE
        self.thread_count = torch.get_num_threads() if is_large_batch else 1
        self._use_bfloat16 = context.precision == "bfloat16" or (
            context.precision == "auto" and is_large_batch and supports_bfloat16(table.device)
        )
        self._parameters = [
            parameter for parameter in state.model.parameters() if parameter.requires_grad
        ]
        self._dense_optimizer = torch.optim.AdamW(
            self._parameters, config.learning_rate, weight_decay=config.weight_decay, fused=True
        )
        adagrad_class = CompiledRowAdagrad if table.is_cpu else RowAdagrad
        l2 = torch.from_numpy(config.l2 + config.prior / data.total_id_counts)
        adagrad = adagrad_class(table, config.table_rate, config.damping, l2)
        adagrad.accumulators *= torch.as_tensor(data.accumulator_scale, device=table.device)
        self._sparse_optimizer = (
            WeightedPoolingOptimizer(adagrad) if state.model.uses_weighted_pooling else adagrad
        )

    def train_batch(self, row_indices: Int64Array, rng: np.random.Generator) -> float:
        state, distributed = self._state, self._distributed
        # If a batch has fewer rows than there are processes, the others repeat its last row.
        shard = row_indices[min(distributed.rank, len(row_indices) - 1) :: distributed.world_size]
        batch = _load_batch(self._data, shard, state.hyperparameters.unknown_rate, rng)
        inputs = state.build_inputs(batch)
        embeddings = [inputs[name].requires_grad_() for name in batch.lookups]
        device = state.embedding_table.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self._use_bfloat16):
            logits = state.model(**inputs)
        # A sum makes embedding updates independent of the batch size. Adam is scale-invariant.
        loss = compute_batch_loss(logits, batch)
        gradients = torch.autograd.grad(
            loss, [*embeddings, *self._parameters], materialize_grads=True
        )
        dense_gradients = [gradient.contiguous() for gradient in gradients[len(embeddings) :]]
        total_loss = loss.detach()
        distributed.all_reduce_tensors([*dense_gradients, total_loss])
        for parameter, gradient in zip(self._parameters, dense_gradients, strict=True):
            parameter.grad = gradient
        self._dense_optimizer.step()
        ids, sparse_gradients = self._sparse_optimizer.accumulate_gradients(
            zip(batch.lookups.values(), gradients[: len(embeddings)], strict=True)
        )
        ids, sparse_gradients = distributed.all_reduce_sparse_gradients(ids, sparse_gradients)
        self._sparse_optimizer.apply_gradients(ids, sparse_gradients)
        return float(total_loss)

    def state_dict(self) -> dict[str, Any]:
        return {
            "dense": self._dense_optimizer.state_dict(),
            "sparse": self._sparse_optimizer.accumulators,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._dense_optimizer.load_state_dict(state["dense"])
        self._sparse_optimizer.accumulators.copy_(state["sparse"])


def get_default_batch_size(row_count: int) -> int:
    """Return the power of two from 256 to 4,096 that gives 128 to 256 steps per epoch."""
    return min(max(256, 1 << (row_count // 256).bit_length()), 4096)


def supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
