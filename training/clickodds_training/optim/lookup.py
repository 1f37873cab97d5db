"""Looking up pooled embeddings in a torch table."""

import numpy as np
import torch
from torch import Tensor

from clickodds.features.pooling import PoolingMode, pool_embeddings
from clickodds.features.vocabulary import PADDING_ID
from clickodds_training.data.batches import EmbeddingLookup


def gather_embeddings(
    embedding_table: Tensor, lookup: EmbeddingLookup, pooling_mode: PoolingMode = "fields"
) -> Tensor:
    """Return [..., field_count or 1, embedding_dim]. On the CPU this is the serving kernel."""
    if not embedding_table.is_cpu:
        return gather_embeddings_in_torch(embedding_table, lookup, pooling_mode)
    ids = lookup.ids.reshape(-1, lookup.ids.shape[-1])
    pooled = pool_embeddings(embedding_table.numpy(), ids, lookup.slot_offsets, pooling_mode)
    return torch.from_numpy(pooled).view(*lookup.ids.shape[:-1], *pooled.shape[1:])


def gather_embeddings_in_torch(
    embedding_table: Tensor, lookup: EmbeddingLookup, pooling_mode: PoolingMode
) -> Tensor:
    """Compute `gather_embeddings` with torch operators, for a table on a GPU."""
    ids, field_indices, pooling_weights = convert_lookup(lookup, embedding_table.device)
    field_count = len(lookup.slot_offsets) - 1
    pooled = embedding_table.new_zeros(*ids.shape[:-1], field_count, embedding_table.shape[1])
    pooled.index_add_(-2, field_indices, embedding_table[ids] * pooling_weights[..., None])
    return pooled if pooling_mode == "fields" else pooled.sum(-2, keepdim=True)


def convert_lookup(lookup: EmbeddingLookup, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ids, each slot's field index, and each id's weight in its field's mean."""
    ids = torch.tensor(lookup.ids, device=device).long()
    slot_counts = torch.tensor(np.diff(lookup.slot_offsets), device=device)
    field_indices = torch.repeat_interleave(slot_counts)
    mask = (ids != PADDING_ID).float()
    lengths = mask.new_zeros(*ids.shape[:-1], len(slot_counts)).index_add_(-1, field_indices, mask)
    return ids, field_indices, mask / lengths.clamp(min=1)[..., field_indices]
