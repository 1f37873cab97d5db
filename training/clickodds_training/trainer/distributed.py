"""Data-parallel training under `torchrun`: each process takes a shard of every batch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed

from clickodds_training.optim.adagrad import sum_by_id

Value = TypeVar("Value")


@dataclass(frozen=True)
class DistributedContext:
    """Collective operations. With one process they communicate nothing."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """Only rank 0 prints and writes files."""
        return self.rank == 0

    def all_reduce_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes, in one collective call."""
        if self.world_size > 1:
            buffer = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(buffer)
            sums = torch.split(buffer, [tensor.numel() for tensor in tensors])
            for tensor, total in zip(tensors, sums, strict=True):
                tensor.copy_(total.view_as(tensor))

    def all_reduce_sparse_gradients(self, ids: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """Sum embedding gradients by id over the processes. Only the used ids are sent."""
        if self.world_size == 1:
            return ids, gradients
        lengths = ids.new_zeros(self.world_size)
        lengths[self.rank] = len(ids)
        distributed.all_reduce(lengths)
        # The ids are bit-cast into an extra first column.
        local = gradients.new_zeros(int(lengths.max()), gradients.shape[1] + 1)
        local[: len(ids), 1:] = gradients
        local.view(torch.int32)[: len(ids), 0] = ids
        shards = [torch.empty_like(local) for _ in range(self.world_size)]
        distributed.all_gather(shards, local)
        merged = torch.cat([shard[:length] for shard, length in zip(shards, lengths, strict=True)])
        return sum_by_id(merged.view(torch.int32)[:, 0], merged[:, 1:])

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite `tensors` with those of rank 0."""
        if self.world_size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, src=0)

    def broadcast_object(self, value: Value) -> Value:
        """Return rank 0's `value`, so that machines that round differently still branch alike."""
        objects = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects, src=0)
        return objects[0]

    def all_reduce_any(self, condition: bool) -> bool:
        count = torch.tensor(int(condition))
        self.all_reduce_tensors([count])
        return bool(count)


@contextmanager
def open_distributed_context(device: str) -> Iterator[DistributedContext]:
    if not distributed.is_torchelastic_launched() or int(os.environ["WORLD_SIZE"]) == 1:
        yield DistributedContext()
        return
    uses_cuda = torch.device(device).type == "cuda"
    distributed.init_process_group("cpu:gloo,cuda:nccl" if uses_cuda else "gloo")
    try:
        if uses_cuda:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        yield DistributedContext(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
