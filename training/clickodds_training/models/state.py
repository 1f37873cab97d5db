"""All trainable state of one model: its network and its embedding table."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from inspect import signature
from typing import Self

import numpy as np
import torch
from torch import Tensor

from clickodds.arrays import Float32Array
from clickodds.features.pooling import PoolingMode
from clickodds.features.vocabulary import PADDING_ID
from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import Hyperparameters
from clickodds_training.data.batches import BatchSource, TrainingBatch, map_batches
from clickodds_training.models.base import Model
from clickodds_training.models.registry import create_model
from clickodds_training.optim.lookup import gather_embeddings


def build_model_inputs(
    embedding_table: Tensor, pooling_mode: PoolingMode, batch: TrainingBatch
) -> dict[str, Tensor]:
    """Build the keyword arguments of `Model.forward`, on the device of `embedding_table`."""
    embeddings = {
        name: gather_embeddings(embedding_table, lookup, pooling_mode)
        for name, lookup in batch.lookups.items()
    }
    device = embedding_table.device
    tensors = {name: torch.from_numpy(array).to(device) for name, array in batch.tensors.items()}
    return embeddings | tensors


@cache
def _list_input_names(forward: Callable[..., Tensor]) -> frozenset[str]:
    return frozenset(signature(forward).parameters)


def _allocate_table(shape: Sequence[int], device: str | torch.device = "cpu") -> Tensor:
    if torch.device(device).type != "cpu":
        return torch.empty(shape, device=device)
    # Unlike torch, numpy requests huge pages, which speed up initialization and random reads.
    return torch.from_numpy(np.empty(shape, np.float32))


@dataclass(frozen=True)
class ModelState:
    hyperparameters: Hyperparameters
    model: Model
    embedding_table: Tensor
    """[id_count, embedding_dim]. The padding embedding is always zero."""

    @classmethod
    def create_random(
        cls, hyperparameters: Hyperparameters, schema: Schema, id_count: int, target_count: int = 1
    ) -> Self:
        model = create_model(schema, hyperparameters, target_count)
        embedding_table = _allocate_table((id_count, model.embedding_dim))
        embedding_table.normal_(0, hyperparameters.init_scale)
        embedding_table[PADDING_ID] = 0
        return cls(hyperparameters, model, embedding_table)

    def copy(self, device: str | torch.device | None = None) -> Self:
        device = device or self.embedding_table.device
        model = deepcopy(self.model).to(device)
        embedding_table = _allocate_table(self.embedding_table.shape, device)
        return type(self)(self.hyperparameters, model, embedding_table.copy_(self.embedding_table))

    def with_hyperparameters(self, hyperparameters: Hyperparameters) -> Self:
        """Return a state that shares these tensors, to be trained with other hyperparameters."""
        return replace(self, hyperparameters=hyperparameters)

    def get_tensors(self) -> list[Tensor]:
        """Return every tensor that training updates, without copying."""
        tensors = self.model.state_dict().values()
        return [self.embedding_table, *(tensor for tensor in tensors if tensor.is_floating_point())]

    def build_inputs(self, batch: TrainingBatch) -> dict[str, Tensor]:
        """Build the inputs that this model takes; a batch may have more, for other members."""
        names = _list_input_names(type(self.model).forward)
        batch = replace(
            batch,
            lookups={name: value for name, value in batch.lookups.items() if name in names},
            tensors={name: value for name, value in batch.tensors.items() if name in names},
        )
        return build_model_inputs(self.embedding_table, self.model.pooling_mode, batch)

    @torch.no_grad()
    def predict_target_logits(self, source: BatchSource) -> Float32Array:
        """Return [row_count, model.target_count] raw logits, which are not calibrated."""
        self.model.eval()

        def predict_batch(batch: TrainingBatch) -> Float32Array:
            logits: Tensor = self.model(**self.build_inputs(batch))
            return logits.reshape(len(batch), -1).cpu().numpy()

        return map_batches(source, predict_batch, self.model.target_count)

    def predict_logits(self, source: BatchSource) -> Float32Array:
        """Return the primary target's raw logits, not corrected for negative downsampling."""
        return self.predict_target_logits(source)[:, 0]
