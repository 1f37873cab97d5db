"""Writes torch parameters into the graph that was exported from them, without exporting again."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from clickodds.arrays import Float32Array


def _get_key(array: Float32Array) -> tuple[tuple[int, ...], bytes]:
    return array.shape, array.tobytes()


class InitializerMap:
    """Matches parameters to initializers by value, as the exporter renames and transposes some.

    A parameter that is folded into another constant, or equals another parameter, has no match.
    """

    def __init__(self, model: onnx.ModelProto, parameters: Mapping[str, Float32Array]) -> None:
        initializer_names = {
            _get_key(numpy_helper.to_array(tensor)): tensor.name
            for tensor in model.graph.initializer
        }
        key_counts = Counter(map(_get_key, parameters.values()))
        self._sources: dict[str, tuple[str, bool]] = {}
        for name, array in parameters.items():
            if key_counts[_get_key(array)] == 1 and array.any():
                for is_transposed in (True, False):
                    if match := initializer_names.get(
                        _get_key(array.T if is_transposed else array)
                    ):
                        self._sources[match] = name, is_transposed
        self.parameter_names = sorted({name for name, _ in self._sources.values()})

    def write_parameters(
        self, model: onnx.ModelProto, parameters: Mapping[str, Float32Array]
    ) -> None:
        for tensor in model.graph.initializer:
            if tensor.name in self._sources:
                name, is_transposed = self._sources[tensor.name]
                array = parameters[name].T if is_transposed else parameters[name]
                tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(array), tensor.name))
