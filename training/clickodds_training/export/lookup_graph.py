"""The lookup stages of inference as ONNX subgraphs: from encoded rows to the network's inputs."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from clickodds.arrays import Float32Array, IdArray
from clickodds.artifacts.bundle import Bundle
from clickodds.features.counts import ITEM_WEIGHT_PRIOR
from clickodds.features.crosses import DENSE_MULTIPLIER, CrossHasher
from clickodds.features.encoder import Encoder
from clickodds.features.vocabulary import PADDING_ID
from clickodds.features.vocabulary_updates import list_entries
from clickodds.inference.onnx_session import COUNTS_INPUT, DENSE_INPUT, EMBEDDINGS_INPUT
from clickodds.schema.fields import Schema

_MANTISSA_BITS, _EXPONENT_MASK, _EXPONENT_BIAS = 52, 0x7FF, 1023


class GraphBuilder:
    """Creates nodes and constants with the prefix "lookup/", which the network never uses."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.nodes: list[onnx.NodeProto] = []

    def add_constant(self, values: ArrayLike) -> str:
        name = f"lookup/constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def add_node(self, op_type: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Return the name of the output. An input is a tensor name or a constant value."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output = f"lookup/{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output


def _build_membership(schema: Schema) -> Float32Array:
    """Return [field_count, slot_count]: 1 where the slot belongs to the field."""
    return np.eye(len(schema.fields), dtype=np.float32).repeat(np.diff(schema.slot_offsets), axis=1)


class LookupGraphBuilder:
    """The subgraphs share the vocabulary and the table. Tensors may have any leading axes."""

    def __init__(self, builder: GraphBuilder, bundle: Bundle) -> None:
        value_hashes, value_ids = list_entries(bundle.load_vocabulary().entries)
        hashes = np.append(value_hashes.view(np.int64), 0)
        ids = np.append(value_ids, PADDING_ID).astype(np.int32)
        order = np.argsort(hashes)
        self._builder, self._entry_count, self._manifest = builder, len(hashes), bundle.manifest
        self._sorted_hashes = builder.add_constant(hashes[order])
        self._sorted_ids = builder.add_constant(ids[order])
        self._table = builder.add_constant(bundle.load_embedding_table())
        self._embedding_dim = bundle.manifest.table.width - bundle.manifest.table.count_columns
        self._oov_ids = Encoder(bundle.manifest.inputs).oov_ids

    def add_row_inputs(self, encoded: str) -> dict[str, str]:
        """Map [..., row_width] encoded rows to the network's inputs, by input name."""
        schema = self._manifest.inputs
        hashes = self._add_slice(encoded, 0, schema.slot_count)
        rows = self._add_table_lookup(hashes, self._oov_ids)
        inputs = {EMBEDDINGS_INPUT: self._add_embedding_pooling(rows, hashes, schema)}
        if self._manifest.table.count_columns:
            inputs[COUNTS_INPUT] = self._add_count_pooling(rows, hashes, encoded)
        if schema.dense_count:
            bits = self._add_slice(encoded, schema.slot_count, schema.row_width)
            inputs[DENSE_INPUT] = self._add_float_decoding(bits)
        return inputs

    def add_history_input(self, hashes: str) -> str:
        schema = self._manifest.inputs.item_schema
        rows = self._add_table_lookup(hashes, self._oov_ids[-schema.slot_count :])
        return self._add_embedding_pooling(rows, hashes, schema)

    def _add_slice(self, tensor: str, start: int, end: int) -> str:
        return self._builder.add_node("Slice", tensor, [start], [end], [-1])

    def _add_value_mask(self, hashes: str) -> str:
        """Return [..., slot_count, 1]: 0 for padding, otherwise 1."""
        add_node = self._builder.add_node
        mask = add_node("Cast", add_node("Not", add_node("Equal", hashes, 0)), to=TensorProto.FLOAT)
        return add_node("Unsqueeze", mask, [-1])

    def _add_table_lookup(self, hashes: str, oov_ids: IdArray) -> str:
        return self._builder.add_node("Gather", self._table, self._add_id_lookup(hashes, oov_ids))

    def _add_embedding_pooling(self, rows: str, hashes: str, schema: Schema) -> str:
        """Add the equivalent of `pool_embeddings`."""
        add_node, embeddings = self._builder.add_node, self._add_slice(rows, 0, self._embedding_dim)
        if schema.slot_count > len(schema.fields):
            membership = _build_membership(schema)
            lengths = add_node("MatMul", membership, self._add_value_mask(hashes))
            sums = add_node("MatMul", membership, embeddings)
            embeddings = add_node("Div", sums, add_node("Max", lengths, np.float32(1)))
        if self._manifest.table.layout == "sum":
            return add_node("ReduceSum", embeddings, [-2])
        return embeddings

    def _add_count_pooling(self, rows: str, hashes: str, encoded: str) -> str:
        """Add the equivalents of `CrossHasher` and `pool_counts`."""
        add_node, schema = self._builder.add_node, self._manifest.inputs
        counts, membership = self._add_count_decoding(rows), _build_membership(schema)
        impressions = add_node("Add", add_node("Add", *counts), np.float32(ITEM_WEIGHT_PRIOR))
        weights = add_node("Div", self._add_value_mask(hashes), impressions)
        total_weights = add_node("MatMul", membership, weights)
        sums = (add_node("MatMul", membership, add_node("Mul", part, weights)) for part in counts)
        counts = [add_node("Div", part, total_weights) for part in sums]
        if schema.crosses:
            parents = np.zeros((schema.row_width, len(schema.crosses)), np.int64)
            for index, columns in enumerate(CrossHasher(schema).parent_columns):
                parents[columns, index] = 1
            parents[schema.slot_count :] *= int(DENSE_MULTIPLIER)
            cross_hashes = add_node("BitwiseOr", add_node("MatMul", encoded, parents), 1)
            cross_rows = self._add_table_lookup(cross_hashes, np.zeros(1, np.int32))
            pairs = zip(counts, self._add_count_decoding(cross_rows), strict=True)
            counts = [add_node("Concat", *pair, axis=-2) for pair in pairs]
        return add_node("Concat", *(add_node("Unsqueeze", part, [-3]) for part in counts), axis=-3)

    def _add_count_decoding(self, rows: str) -> list[str]:
        """Return the negative and the positive counts, each [..., target_count]."""
        target_count = self._manifest.table.count_columns // 2
        starts = (self._embedding_dim, self._embedding_dim + target_count)
        roots = (self._add_slice(rows, start, start + target_count) for start in starts)
        return [self._builder.add_node("Mul", root, root) for root in roots]

    def _add_float_decoding(self, bits: str) -> str:
        """Convert the bits of float64 values to float32 values. ONNX has no bit cast."""
        add_node, implicit_one = self._builder.add_node, 1 << _MANTISSA_BITS
        fraction = add_node("BitwiseAnd", bits, implicit_one - 1)
        exponent_bits = add_node("BitwiseAnd", bits, _EXPONENT_MASK << _MANTISSA_BITS)
        exponent = add_node("Div", exponent_bits, implicit_one)
        mantissa, power = (
            add_node("Cast", add_node("Add", tensor, offset), to=TensorProto.DOUBLE)
            for tensor, offset in (
                (fraction, implicit_one),
                (exponent, -_EXPONENT_BIAS - _MANTISSA_BITS),
            )
        )
        magnitude = add_node("Mul", mantissa, add_node("Pow", 2.0, power))
        value = add_node("Cast", magnitude, to=TensorProto.FLOAT)
        value = add_node("Where", add_node("Less", bits, 0), add_node("Neg", value), value)
        return add_node(
            "Where", add_node("Equal", exponent, _EXPONENT_MASK), np.float32(np.nan), value
        )

    def _add_id_lookup(self, hashes: str, oov_ids: IdArray) -> str:
        """Add an unrolled binary search of the vocabulary."""
        add_node, range_size = self._builder.add_node, self._entry_count
        index = add_node("Mul", hashes, 0)
        while range_size > 1:
            middle = add_node("Add", index, range_size // 2)
            is_below = add_node("Less", hashes, add_node("Gather", self._sorted_hashes, middle))
            index = add_node("Where", is_below, index, middle)
            range_size -= range_size // 2
        is_found = add_node("Equal", hashes, add_node("Gather", self._sorted_hashes, index))
        return add_node("Where", is_found, add_node("Gather", self._sorted_ids, index), oov_ids)
