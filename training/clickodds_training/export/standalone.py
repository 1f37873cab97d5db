"""`export`: a version's vocabulary, embeddings and network as one graph of standard ONNX ops."""

import json
from pathlib import Path

import onnx
from onnx import helper

from clickodds.artifacts.bundle import NETWORK_FILE, Bundle
from clickodds.errors import InputError, TooLargeError
from clickodds.inference.history_inputs import HISTORY_INPUT
from clickodds.inference.onnx_session import EMBEDDINGS_INPUT
from clickodds_training.export.lookup_graph import GraphBuilder, LookupGraphBuilder
from clickodds_training.io.output import open_output_file

# The inputs that take value hashes. The hash of padding is 0.
KEYS_INPUT, HISTORY_KEYS_INPUT = "keys", "history_keys"
MAX_ONNX_BYTES = 2**31 - 1
_VOCABULARY_ENTRY_BYTES = 12  # An int64 hash and an int32 id.
_OVERHEAD_BYTES = 1 << 20  # The schema and the operators.


def build_standalone_graph(bundle: Bundle) -> onnx.ModelProto:
    """Prepend the embedding lookup to the network of `bundle`.

    Raises:
        TooLargeError: The model would exceed `MAX_ONNX_BYTES`.
    """
    manifest = bundle.manifest
    size_bytes = 4 * manifest.table.rows * manifest.table.width + manifest.files[NETWORK_FILE].size
    size_bytes += _VOCABULARY_ENTRY_BYTES * manifest.table.rows + _OVERHEAD_BYTES
    if size_bytes > MAX_ONNX_BYTES:
        raise TooLargeError(
            f"version {manifest.version} needs {size_bytes / 2**30:.2f} GB, and an ONNX file holds "
            "2 GB; train with a higher min_count or a smaller embedding dimension, or use "
            "`clickodds serve`"
        )
    model = onnx.load(bundle.path / NETWORK_FILE)
    graph, builder = model.graph, GraphBuilder(model.graph)
    lookup_builder = LookupGraphBuilder(builder, bundle)
    computed_inputs = lookup_builder.add_row_inputs(KEYS_INPUT)
    key_inputs = {EMBEDDINGS_INPUT: (KEYS_INPUT, manifest.inputs.row_width)}
    if manifest.history_length:
        computed_inputs[HISTORY_INPUT] = lookup_builder.add_history_input(HISTORY_KEYS_INPUT)
        key_inputs[HISTORY_INPUT] = (HISTORY_KEYS_INPUT, manifest.inputs.item_schema.slot_count)
    for name, tensor in computed_inputs.items():
        builder.nodes.append(helper.make_node("Identity", [tensor], [name]))
    for graph_input in list(graph.input):
        if graph_input.name in key_inputs:
            name, width = key_inputs[graph_input.name]
            dims = graph_input.type.tensor_type.shape.dim
            shape = [*(dim.dim_param or dim.dim_value for dim in dims[:-2]), width]
            graph_input.CopyFrom(helper.make_tensor_value_info(name, onnx.TensorProto.INT64, shape))
        elif graph_input.name in computed_inputs:
            graph.input.remove(graph_input)
    nodes = [*builder.nodes, *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    metadata = {"version": manifest.version, "schema": manifest.inputs.model_dump_json()}
    metadata["labels"] = json.dumps(manifest.labels)
    helper.set_model_props(model, metadata)
    return model


def export_standalone_model(bundle: Bundle, output_path: Path) -> None:
    if output_path.suffix.lower() != ".onnx":
        raise InputError(f"{output_path}: the name must end in .onnx")
    content = build_standalone_graph(bundle).SerializeToString()
    with open_output_file(output_path) as file:
        file.write(content)
