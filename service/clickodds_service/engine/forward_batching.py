"""Merges the forward passes of small concurrent requests, across routes."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from clickodds.inference.batches import ModelInputs, ModelOutputs
from clickodds.inference.scorer import INFERENCE_CHUNK_SIZE
from clickodds_service.engine.micro_batcher import MicroBatcher

MAX_MERGED_REQUEST_ROWS = 64
"""A larger request gains almost nothing from sharing a forward pass."""

ForwardFunction = Callable[[ModelInputs], ModelOutputs]


class _PendingForward(NamedTuple):
    forward: ForwardFunction
    inputs: ModelInputs
    row_count: int
    result: asyncio.Future[ModelOutputs]


async def _run_merged_passes(batch: list[_PendingForward]) -> None:
    by_model: dict[ForwardFunction, list[_PendingForward]] = defaultdict(list)
    for pending in batch:
        if not pending.result.cancelled():
            by_model[pending.forward].append(pending)
    for forward, group in by_model.items():
        try:
            outputs = forward(ModelInputs.concatenate([pending.inputs for pending in group]))
        except Exception as error:
            for pending in group:
                pending.result.set_exception(error)
            continue
        row_offset = 0
        for pending in group:
            pending.result.set_result(outputs[row_offset : row_offset + pending.row_count])
            row_offset += pending.row_count


class ForwardQueue:
    """Awaitable forward passes on top of a `MicroBatcher`."""

    def __init__(self) -> None:
        self._batcher = MicroBatcher(_run_merged_passes, INFERENCE_CHUNK_SIZE)

    async def run_forward(
        self, forward: ForwardFunction, inputs: ModelInputs, row_count: int
    ) -> ModelOutputs:
        """Return `forward(inputs)`, merged with other pending calls of the same function."""
        if not self._batcher.has_capacity(row_count):
            # The first request of a loop iteration runs immediately; later ones join the batch.
            self._batcher.open_batch()
            return forward(inputs)
        result: asyncio.Future[ModelOutputs] = asyncio.get_running_loop().create_future()
        self._batcher.submit(_PendingForward(forward, inputs, row_count, result), row_count)
        return await result
