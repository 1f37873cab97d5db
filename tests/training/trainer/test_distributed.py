"""Opening a process group under `torchrun`."""

from unittest.mock import Mock, call

import pytest
import torch

from clickodds_training.trainer import distributed


@pytest.mark.parametrize(
    ("device", "backend", "expected_calls"),
    [("cpu", "gloo", []), ("cuda", "cpu:gloo,cuda:nccl", [call(5)])],
)
def test_gpu_is_selected_only_for_a_cuda_device(device, backend, expected_calls, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_RANK", "5")
    monkeypatch.setattr(distributed, "distributed", torch_distributed := Mock())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", set_device := Mock())
    with distributed.open_distributed_context(device):
        torch_distributed.init_process_group.assert_called_once_with(backend)
    assert set_device.call_args_list == expected_calls
