"""Running torch's ONNX exporter."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn


def export_onnx(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    dynamic_axes: Sequence[Mapping[int, Any]],
    output_names: Sequence[str],
) -> onnx.ModelProto:
    """Trace `module` on `inputs`, which are keyed by argument name.

    Args:
        dynamic_axes: For each input, the `torch.export.Dim` of each axis whose size may vary.
    """
    input_names = list(inputs)
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)  # It warns about missing optional packages, such as torchvision.
    try:
        with warnings.catch_warnings(action="ignore"):  # Deprecations inside torch.
            program = torch.onnx.export(
                _PositionalArgumentAdapter(module, input_names).eval(),
                tuple(inputs.values()),
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=(tuple(dynamic_axes),),
                verbose=False,
            )
    finally:
        logger.setLevel(previous_level)
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    # The exporter's metadata holds stack traces, which contain local paths.
    graph = model.graph
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        element.ClearField("metadata_props")
    return model


class _PositionalArgumentAdapter(nn.Module):
    def __init__(self, module: nn.Module, argument_names: list[str]) -> None:
        super().__init__()
        self.module, self._argument_names = module, argument_names

    def forward(self, *inputs: Tensor) -> Any:
        return self.module(**dict(zip(self._argument_names, inputs, strict=True)))
