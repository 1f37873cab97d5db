import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds.inference.batches import ModelInputs, ModelOutputs
from clickodds.inference.scorer import INFERENCE_CHUNK_SIZE
from clickodds_service.engine.forward_batching import MAX_MERGED_REQUEST_ROWS, ForwardQueue
from clickodds_service.engine.micro_batcher import MicroBatcher


def negate(inputs):
    return ModelOutputs(-inputs.tensors["values"])


def run_forward(queue, forward, values):
    return queue.run_forward(forward, ModelInputs({"values": np.array(values)}), len(values))


def test_micro_batcher_groups_items_by_loop_iteration_and_size_limit():
    batches = []

    async def record_batch(batch):
        batches.append(list(batch))

    async def submit_items():
        batcher = MicroBatcher(record_batch, max_rows=3)
        for items in ("abcde", "f", "gh"):
            for item in items:
                batcher.submit(item)
            await asyncio.sleep(0)

    asyncio.run(submit_items())
    assert list(map("".join, batches)) == ["abc", "de", "f", "gh"]


def test_micro_batcher_does_not_queue_behind_a_waiting_batch():
    async def submit_items():
        finished = asyncio.Event()

        async def process_batch(batch):
            if batch == ["slow"]:
                await finished.wait()
            finished.set()

        batcher = MicroBatcher(process_batch, max_rows=8)
        batcher.submit("slow")
        await asyncio.sleep(0)
        batcher.submit("fast")
        await asyncio.wait_for(finished.wait(), 5)

    asyncio.run(submit_items())


REQUEST_SIZES = st.lists(st.integers(1, MAX_MERGED_REQUEST_ROWS), min_size=1, max_size=30)


@given(st.lists(REQUEST_SIZES, max_size=3))
def test_concurrent_requests_share_forward_passes_and_get_their_own_outputs(iterations):
    pass_sizes = []

    def forward(inputs):
        pass_sizes.append(len(inputs.tensors["values"]))
        return negate(inputs)

    async def serve_requests():
        queue = ForwardQueue()
        for sizes in iterations:
            pass_sizes.clear()
            requests = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
            results = await asyncio.gather(*(run_forward(queue, forward, r) for r in requests))
            assert [list(-result.probabilities) for result in results] == list(map(list, requests))
            assert len(pass_sizes) <= 2 * (sum(sizes) // INFERENCE_CHUNK_SIZE + 1)
            assert max(pass_sizes) <= INFERENCE_CHUNK_SIZE

    asyncio.run(serve_requests())


def test_requests_for_different_models_are_not_merged():
    def double(inputs):
        return ModelOutputs(2 * inputs.tensors["values"])

    async def serve_requests():
        queue, functions = ForwardQueue(), [negate, double, negate, double]
        return await asyncio.gather(*(run_forward(queue, each, [1]) for each in functions))

    results = asyncio.run(serve_requests())
    assert [result.probabilities.item() for result in results] == [-1, 2, -1, 2]


def test_single_request_does_not_yield_to_the_event_loop():
    async def serve_request():
        with pytest.raises(StopIteration):
            run_forward(ForwardQueue(), negate, [1]).send(None)

    asyncio.run(serve_request())


def test_all_requests_complete_after_a_failure_or_a_cancellation():
    def raise_error(inputs):
        raise ValueError("forward pass failed")

    async def serve_requests():
        queue = ForwardQueue()
        tasks = [asyncio.create_task(run_forward(queue, raise_error, [1])) for _ in range(4)]
        await asyncio.sleep(0)
        tasks[1].cancel()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 5)

    error_types = list(map(type, asyncio.run(serve_requests())))
    assert error_types == [ValueError, asyncio.CancelledError, ValueError, ValueError]
