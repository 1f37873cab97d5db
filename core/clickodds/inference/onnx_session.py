"""Runs a bundle's ONNX graph."""

from pathlib import Path

import onnxruntime

from clickodds.arrays import Float32Array
from clickodds.errors import BundleError
from clickodds.inference.batches import NamedTensors

EMBEDDINGS_INPUT = "embeddings"
COUNTS_INPUT = "counts"
DENSE_INPUT = "dense"
PROBABILITY_OUTPUT = "probability"
_RUN_OPTIONS = onnxruntime.RunOptions()  # Shared, or each call would allocate its own.


class OnnxSession:
    """A single-threaded CPU session. Raises BundleError if the graph cannot be loaded."""

    def __init__(self, graph: Path | bytes) -> None:
        options = onnxruntime.SessionOptions()
        # By default onnxruntime spins one thread per host core, ignoring a container's CPU quota.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        name, source = (graph.name, str(graph)) if isinstance(graph, Path) else ("the graph", graph)
        try:
            self._session = onnxruntime.InferenceSession(
                source, options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # onnxruntime's exceptions share no narrower base class.
            raise BundleError(f"{name} cannot be loaded: {error}") from error
        self.input_names = {graph_input.name for graph_input in self._session.get_inputs()}

    def run(self, tensors: NamedTensors, output_name: str = PROBABILITY_OUTPUT) -> Float32Array:
        output: Float32Array = self._session.run([output_name], tensors, _RUN_OPTIONS)[0]
        return output
