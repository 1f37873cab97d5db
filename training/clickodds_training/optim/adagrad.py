"""Row-wise Adagrad: sparse updates of only the embeddings that a batch used."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from clickodds.features.vocabulary import PADDING_ID
from clickodds_training.data.batches import EmbeddingLookup
from clickodds_training.optim import kernels
from clickodds_training.optim.lookup import convert_lookup

# Each lookup, with the gradient of the summed loss with respect to its pooled embeddings.
LookupGradients = Iterable[tuple[EmbeddingLookup, Tensor]]


class RowAdagrad:
    """Adagrad with one accumulator per embedding, in torch operators, so for any device."""

    def __init__(
        self,
        embedding_table: Tensor,
        learning_rate: float,
        initial_accumulator_value: float,
        l2: float | Tensor,
    ) -> None:
        """`l2` is the L2 coefficient per occurrence: a scalar, or one for each id."""
        id_count = len(embedding_table)
        self.embedding_table, self.learning_rate = embedding_table, learning_rate
        self.l2 = torch.as_tensor(l2).to(embedding_table).expand(id_count).contiguous()
        self.accumulators = embedding_table.new_full((id_count,), initial_accumulator_value)

    def accumulate_gradients(self, lookup_gradients: LookupGradients) -> tuple[Tensor, Tensor]:
        """Sum the gradients by id.

        Returns:
            The unique ids, and [len(ids), embedding_dim + 1]: each id's gradient, followed by its
            occurrence count.
        """
        all_ids, all_gradients = [], []
        for lookup, gradient in lookup_gradients:
            ids, field_indices, weights = convert_lookup(lookup, self.embedding_table.device)
            by_slot = gradient[..., field_indices.clamp(max=gradient.shape[-2] - 1), :]
            with_counts = torch.nn.functional.pad(by_slot, (0, 1), value=1) * weights[..., None]
            all_ids.append(ids[ids != PADDING_ID])
            all_gradients.append(with_counts[ids != PADDING_ID])
        return sum_by_id(torch.cat(all_ids), torch.cat(all_gradients))

    def apply_gradients(self, ids: Tensor, gradients: Tensor) -> None:
        """Take one step, from the result of `accumulate_gradients`, which it may overwrite."""
        penalty = self.l2[ids, None] * gradients[:, -1:] * self.embedding_table[ids]
        gradient = gradients[:, :-1] + penalty
        self.accumulators[ids] += gradient.square().mean(1)
        scales = self.accumulators[ids].rsqrt()[:, None]
        self.embedding_table[ids] -= self.learning_rate * gradient * scales


def sum_by_id(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unique `ids`, and for each the sum of its rows of `values`."""
    unique_ids, inverse = torch.unique(ids, return_inverse=True)
    sums = values.new_zeros(len(unique_ids), values.shape[1]).index_add_(0, inverse, values)
    return unique_ids, sums


class CompiledRowAdagrad(RowAdagrad):
    """The same updates in numba kernels, several times as fast on a CPU."""

    def __init__(
        self,
        embedding_table: Tensor,
        learning_rate: float,
        initial_accumulator_value: float,
        l2: float | Tensor,
    ) -> None:
        super().__init__(embedding_table, learning_rate, initial_accumulator_value, l2)
        id_count, embedding_dim = embedding_table.shape
        self._index_by_id = np.full(id_count, -1, np.int32)
        # Sized for every id, but only the pages that a batch fills become resident.
        self._unique_ids = np.empty(id_count, np.int32)
        self._gradients = np.empty((id_count, embedding_dim + 1), np.float32)

    def accumulate_gradients(self, lookup_gradients: LookupGradients) -> tuple[Tensor, Tensor]:
        unique_count = 0
        for lookup, gradient in lookup_gradients:
            unique_count = kernels.accumulate_gradients(
                lookup.ids.reshape(-1, lookup.ids.shape[-1]),
                lookup.slot_offsets,
                gradient.flatten(0, -3).contiguous().numpy(),
                self._index_by_id,
                self._unique_ids,
                self._gradients,
                unique_count,
            )
        ids, gradients = self._unique_ids[:unique_count], self._gradients[:unique_count]
        self._index_by_id[ids] = -1
        return torch.from_numpy(ids), torch.from_numpy(gradients)

    def apply_gradients(self, ids: Tensor, gradients: Tensor) -> None:
        kernels.apply_adagrad(
            self.embedding_table.numpy(),
            self.accumulators.numpy(),
            ids.numpy(),
            gradients.numpy(),
            np.float32(self.learning_rate),
            self.l2.numpy(),
        )
