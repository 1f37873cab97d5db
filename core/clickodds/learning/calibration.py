"""Tracks each target's calibration offset, and writes it into a serialized graph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from clickodds.arrays import Float32Array, Float64Array
from clickodds.artifacts.manifest import Manifest
from clickodds.errors import BundleError

PRIOR_INFORMATION = 400.0
"""The weight of the current offset, in positives. It keeps the offset's noise near 3%."""
MAX_SHIFT = math.log(4)
"""The limit on the total change of a logit offset since training."""
_ERROR_Z_SCORE = 3
_SHIFT_NAME = "online_shift"


class Calibrator:
    """A Newton step on the offset, from predictions for rows that were not yet learned."""

    def __init__(self, target_count: int, funnel: bool) -> None:
        self._funnel = funnel
        self._gradients, self._curvatures = np.zeros(target_count), np.zeros(target_count)

    def add_rows(self, probabilities: Float32Array, increments: Float64Array) -> None:
        """In a funnel, `increments` are conditional, and `probabilities` per impression."""
        weights, positives = increments.sum(axis=1), increments[:, 1]
        if self._funnel:
            probabilities = probabilities.copy()
            probabilities[:, 1:] /= np.maximum(probabilities[:, :-1], 1e-30)
        self._gradients += (positives - weights * probabilities).sum(axis=0)
        self._curvatures += (weights * probabilities * (1 - probabilities)).sum(axis=0)

    def has_significant_error(self) -> bool:
        """Whether a target's positives differ from the prediction by `_ERROR_Z_SCORE`."""
        return bool((np.square(self._gradients) > _ERROR_Z_SCORE**2 * (self._curvatures + 1)).any())

    def take_step(self, shifts: Float64Array) -> Float64Array:
        """Return the new total shifts, and forget the rows."""
        steps = self._gradients / (self._curvatures + PRIOR_INFORMATION)
        self._gradients[:] = self._curvatures[:] = 0
        return np.clip(shifts + steps, -MAX_SHIFT, MAX_SHIFT)


def set_logit_shifts(serialized_graph: bytes, shifts: Float64Array) -> bytes:
    """Add `shifts` to the logits of the exported graph, replacing any earlier shifts."""
    model = onnx.load_from_string(serialized_graph)
    graph = model.graph
    # The last of these nodes is the output's sigmoid, which is exported as 1 / (1 + exp(-logit)).
    indices = [i for i, node in enumerate(graph.node) if node.op_type in ("Exp", "Sigmoid")]
    if not indices:
        raise BundleError("the graph has no sigmoid, so its calibration cannot be updated")
    sigmoid = graph.node[indices[-1]]
    values = (-shifts if sigmoid.op_type == "Exp" else shifts).astype(np.float32)
    tensor = numpy_helper.from_array(values, _SHIFT_NAME)
    if existing := [each for each in graph.initializer if each.name == _SHIFT_NAME]:
        existing[0].CopyFrom(tensor)
    else:
        addition = helper.make_node("Add", [sigmoid.input[0], _SHIFT_NAME], ["shifted_logits"])
        sigmoid.input[0] = addition.output[0]
        graph.node.insert(indices[-1], addition)
        graph.initializer.append(tensor)
    serialized: bytes = model.SerializeToString()
    return serialized


def build_calibration_metadata(manifest: Manifest, changes: Sequence[float]) -> dict[str, Any]:
    """Return the manifest fields after each target's offset is increased by `changes`."""
    targets = tuple(
        target.model_copy(
            update={
                "calibration": target.calibration.model_copy(
                    update={"shift": target.calibration.shift + change}
                )
            }
        )
        for target, change in zip(manifest.all_targets, changes, strict=True)
    )
    return {"calibration": targets[0].calibration, "targets": targets if manifest.targets else ()}
