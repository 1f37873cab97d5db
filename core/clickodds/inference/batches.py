"""The types that pass between the stages of inference: encode, look up and forward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import Float32Array, IdArray
from clickodds.history.events import HistoryQuery
from clickodds.schema.log_columns import get_probability_columns

NamedTensors = dict[str, NDArray[Any]]


@dataclass(slots=True)
class FeatureBatch:
    """Encoded rows."""

    ids: IdArray
    """[row_count, slot_count + cross_count]: table rows. Id 0 is padding or an unseen cross."""
    history_query: HistoryQuery | None = None
    """Set if and only if the model reads user histories."""
    dense: Float32Array | None = None
    """[row_count, dense_count], NaN where missing. Set if the model has dense inputs."""

    def __len__(self) -> int:
        return len(self.ids)

    def get_dense(self, rows: slice) -> Float32Array | None:
        return None if self.dense is None else self.dense[rows]

    @staticmethod
    def concatenate(batches: Sequence["FeatureBatch"]) -> "FeatureBatch":
        if len(batches) == 1:
            return batches[0]
        result = FeatureBatch(np.concatenate([batch.ids for batch in batches]))
        if dense := [batch.dense for batch in batches if batch.dense is not None]:
            result.dense = np.concatenate(dense)
        if queries := [batch.history_query for batch in batches if batch.history_query is not None]:
            result.history_query = HistoryQuery(
                np.concatenate([query.users for query in queries]),
                np.concatenate([query.times for query in queries]),
            )
        return result


@dataclass(slots=True)
class ModelInputs:
    """The inputs of one forward pass."""

    tensors: NamedTensors
    """Keyed by the ONNX graph's input names."""
    ids: IdArray | None = None
    """The ids behind the embeddings. If given, fields common to all rows are computed once."""

    @staticmethod
    def concatenate(batches: Sequence["ModelInputs"]) -> "ModelInputs":
        """Join inputs whose tensors all have rows as the first axis, so not those of histories."""
        return ModelInputs(
            {
                name: np.concatenate([batch.tensors[name] for batch in batches])
                for name in batches[0].tensors
            }
        )


@dataclass(slots=True)
class ModelOutputs:
    """The results of one or more forward passes."""

    probabilities: Float32Array
    """[row_count]: the primary target's calibrated probabilities."""
    targets: Float32Array | None = None
    """[row_count, target_count]. Set if and only if the model has several targets."""

    @staticmethod
    def from_tensor(tensor: Float32Array) -> "ModelOutputs":
        """Wrap the graph's output, which has a target axis only if there are several targets."""
        if tensor.ndim == 1:
            return ModelOutputs(tensor)
        return ModelOutputs(tensor[:, 0].copy(), tensor)

    @property
    def tensor(self) -> Float32Array:
        """The probabilities in the shape of the graph's output."""
        return self.probabilities if self.targets is None else self.targets

    @property
    def by_target(self) -> Float32Array:
        """[row_count, target_count], also for one target."""
        return self.probabilities[:, None] if self.targets is None else self.targets

    def __len__(self) -> int:
        return len(self.probabilities)

    def __getitem__(self, rows: slice) -> "ModelOutputs":
        targets = self.targets
        return ModelOutputs(self.probabilities[rows], None if targets is None else targets[rows])

    def to_columns(self, labels: Sequence[str]) -> dict[str, Float32Array]:
        """Return contiguous arrays, keyed by `get_probability_columns(labels)`."""
        arrays = [self.probabilities, *(() if self.targets is None else self.targets.T.copy())]
        return dict(zip(get_probability_columns(labels), arrays, strict=True))

    @staticmethod
    def concatenate(batches: Sequence["ModelOutputs"], target_count: int = 1) -> "ModelOutputs":
        """Join the outputs of consecutive chunks. `target_count` shapes the result of no chunks."""
        if len(batches) == 1:
            return batches[0]
        if not batches:
            shape = (0, target_count) if target_count > 1 else (0,)
            return ModelOutputs.from_tensor(np.empty(shape, np.float32))
        return ModelOutputs.from_tensor(np.concatenate([batch.tensor for batch in batches]))
