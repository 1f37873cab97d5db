"""Rewriting a bundle's graph for rows that share a context; see `inference.shared_context`.

A linear layer over all fields is a sum of one product per field. The products of the shared
fields are equal in every row, so they are computed once and added to the layer's bias.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from clickodds.arrays import Float32Array
from clickodds.artifacts.bundle import NETWORK_FILE, RANKING_FILE
from clickodds.inference.onnx_session import EMBEDDINGS_INPUT
from clickodds.inference.shared_context import SHARED_MASK_INPUT, VARYING_FIELDS_INPUT


def save_graphs(model: onnx.ModelProto, bundle_directory: Path) -> None:
    """Write `model`, and its ranking graph if it has one."""
    onnx.save(model, bundle_directory / NETWORK_FILE)
    if ranking_model := build_ranking_graph(model):
        onnx.save(ranking_model, bundle_directory / RANKING_FILE)


def build_ranking_graph(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Return None if `model` has no linear layer over all fields, as for an FM or an SNN."""
    graph, flattened_inputs = model.graph, _find_flattened_embeddings(model.graph)
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    field_count = graph.input[0].type.tensor_type.shape.dim[1].dim_value
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        is_linear_layer = node.op_type == "Gemm" and node.input[1] in initializers
        if is_linear_layer and node.input[0] in flattened_inputs and field_count > 1:
            weights = numpy_helper.to_array(initializers[node.input[1]])
            weights = weights.T if _get_attribute(node, "transB") else weights
            field_weights = weights.reshape(field_count, -1, weights.shape[1])
            nodes += _split_linear_layer(node, flattened_inputs[node.input[0]], field_weights)
        else:
            nodes.append(node)
    if len(nodes) == len(graph.node):
        return None
    inputs = [
        *graph.input,
        helper.make_tensor_value_info(
            VARYING_FIELDS_INPUT, TensorProto.INT64, [VARYING_FIELDS_INPUT]
        ),
        helper.make_tensor_value_info(SHARED_MASK_INPUT, TensorProto.FLOAT, [field_count, 1]),
    ]
    rewritten = helper.make_graph(nodes, "ranking", inputs, graph.output, graph.initializer)
    return helper.make_model(
        rewritten, opset_imports=model.opset_import, ir_version=model.ir_version
    )


def _find_flattened_embeddings(graph: onnx.GraphProto) -> dict[str, str]:
    """Map output to input for each node that flattens the embeddings, or a member's slice."""
    embedding_names = {EMBEDDINGS_INPUT}
    for node in graph.node:
        splits_embeddings = node.op_type == "Split" and node.input[0] == EMBEDDINGS_INPUT
        if splits_embeddings and _get_attribute(node, "axis") == 2:
            embedding_names.update(node.output)
    return {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type in ("Reshape", "Flatten") and node.input[0] in embedding_names
    }


def _get_attribute(node: onnx.NodeProto, name: str) -> Any:
    """Return the value of the attribute `name`, or 0 if `node` lacks it."""
    for attribute in node.attribute:
        if attribute.name == name:
            return helper.get_attribute_value(attribute)
    return 0


def _split_linear_layer(
    layer: onnx.NodeProto, embeddings: str, field_weights: Float32Array
) -> list[onnx.NodeProto]:
    """Replace the Gemm `layer` with one for the shared fields and one for the varying fields.

    Args:
        embeddings: The name of a tensor, [row_count, field_count, embedding_dim].
        field_weights: The layer's weights as [field_count, embedding_dim, output_size].
    """
    nodes: list[onnx.NodeProto] = []

    def add_node(op_type: str, *inputs: str, **attributes: Any) -> str:
        output = f"{layer.output[0]}.{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def add_constant(values: ArrayLike) -> str:
        return add_node("Constant", value=numpy_helper.from_array(np.asarray(values)))

    first_row = add_node("Slice", embeddings, add_constant([0]), add_constant([1]))
    shared = add_node("Flatten", add_node("Mul", first_row, SHARED_MASK_INPUT))
    bias = add_node("Gemm", shared, *layer.input[1:], transB=_get_attribute(layer, "transB"))
    varying = add_node("Flatten", add_node("Gather", embeddings, VARYING_FIELDS_INPUT, axis=1))
    weights = add_node("Gather", add_constant(field_weights), VARYING_FIELDS_INPUT)
    weights = add_node("Flatten", weights, axis=2)
    return [*nodes, helper.make_node("Gemm", [varying, weights, bias], layer.output)]
