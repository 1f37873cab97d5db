"""Bundles with random weights, made in milliseconds and without torch."""

import json
from itertools import pairwise

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from clickodds.artifacts import bundle
from clickodds.artifacts.manifest import BundleMetadata, FieldStatistics, TableShape, Target
from clickodds.features.encoder import Encoder
from clickodds.features.pooling import EmbeddingPooler
from clickodds.features.vocabulary import Vocabulary, get_first_value_id
from clickodds.filesystem import create_staging_directory
from clickodds.inference.onnx_session import DENSE_INPUT, EMBEDDINGS_INPUT, PROBABILITY_OUTPUT
from clickodds.inputs.python_reader import read_rows
from clickodds.schema.fields import Field, Schema
from clickodds_training.export.ranking_graph import save_graphs

SCHEMA = Schema(
    fields=(
        Field(name="city"),
        Field(name="slotwidth"),
        Field(name="creative"),
        Field(name="useragent", derive="system_browser"),
        Field(name="slotprice", kind="number", edges=(0, 10, 50, 100)),
        Field(name="tags", kind="list", slots=4),
    ),
    left_out={"click": "the label", "bidid": "a row id"},
)


def generate_rows(row_count, seed=0, city_count=300):
    random = np.random.default_rng(seed)
    return [
        {
            "city": str(random.integers(city_count)),
            "slotwidth": int(random.choice([160, 300, 728])),
            "creative": f"c{random.integers(20)}",
            "useragent": str(random.choice(["windows_ie", "mac_safari", "android_chrome"])),
            "slotprice": int(random.integers(150)),
            "tags": [f"t{tag}" for tag in random.integers(30, size=random.integers(4))],
        }
        for _ in range(row_count)
    ]


def _build_graph(group_count, embedding_dim, layers):
    nodes = [helper.make_node("Flatten", [EMBEDDINGS_INPUT], ["x0"])]
    for depth in range(len(layers)):
        activation = "Sigmoid" if depth == len(layers) - 1 else "Tanh"
        nodes.append(helper.make_node("Gemm", [f"x{depth}", f"w{depth}"], [f"z{depth}"]))
        nodes.append(helper.make_node(activation, [f"z{depth}"], [f"x{depth + 1}"]))
    nodes.append(helper.make_node("Reshape", [f"x{len(layers)}", "shape"], [PROBABILITY_OUTPUT]))
    target_axis = [layers[-1].shape[1]] if layers[-1].shape[1] > 1 else []
    constants = [numpy_helper.from_array(layer, f"w{depth}") for depth, layer in enumerate(layers)]
    graph = helper.make_graph(
        nodes,
        "random",
        [
            helper.make_tensor_value_info(
                EMBEDDINGS_INPUT, TensorProto.FLOAT, ["rows", group_count, embedding_dim]
            )
        ],
        [
            helper.make_tensor_value_info(
                PROBABILITY_OUTPUT, TensorProto.FLOAT, ["rows", *target_axis]
            )
        ],
        [*constants, numpy_helper.from_array(np.array([-1, *target_axis]), "shape")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def add_version(
    model_directory,
    seed=0,
    *,
    schema=SCHEMA,
    rows=None,
    extra_value_count=0,
    embedding_dim=4,
    layout="fields",
    hidden=(16,),
    labels=("click",),
    **metadata_overrides,
):
    """Write a version with the values of `rows` and `extra_value_count` more; return its name."""
    if unknown_names := metadata_overrides.keys() - BundleMetadata.model_fields.keys():
        raise TypeError(f"unknown options: {sorted(unknown_names)}")
    random = np.random.default_rng(seed)
    rows = rows or generate_rows(1000)
    encoder = Encoder(schema)
    keys = np.concatenate([encoder.hash_batch(raw_batch) for raw_batch in read_rows(encoder, rows)])
    keys = np.ascontiguousarray(keys[:, : schema.slot_count])
    known, counts = np.unique(keys[keys > 0], return_counts=True)
    unused = random.integers(1, 2**64, extra_value_count, np.uint64)
    index = Vocabulary.build(
        np.concatenate([known[np.argsort(-counts)], unused]), len(schema.fields)
    )
    size = get_first_value_id(len(schema.fields)) + len(known) + extra_value_count
    table = random.standard_normal((size, embedding_dim), np.float32)
    table[0] = 0

    values = EmbeddingPooler(schema, layout)(table, encoder.lookup_ids(keys[:8], index))
    sizes = [values[0].size, *hidden, len(labels)]
    layers = [
        random.standard_normal((before, after), np.float32) / np.float32(before**0.5)
        for before, after in pairwise(sizes)
    ]
    graph = _build_graph(*values.shape[1:], layers)
    if schema.dense_count:  # The scorer passes this input, and the random network ignores it.
        shape = ["rows", schema.dense_count]
        graph.graph.input.append(
            helper.make_tensor_value_info(DENSE_INPUT, TensorProto.FLOAT, shape)
        )
    values = values.reshape(len(values), -1)
    for layer in layers[:-1]:
        values = np.tanh(values @ layer)
    expected = 1 / (1 + np.exp(-values @ layers[-1]))
    targets = tuple(
        Target(label=label, base_rate=0.5 / (index + 1), metrics={"auc": 0.5 + index / 100})
        for index, label in enumerate(labels)
    )
    if len(labels) == 1:
        expected, targets = expected[:, 0], ()

    metadata = BundleMetadata(
        model="fnn",
        label=labels[0],
        targets=targets,
        inputs=schema,
        table=TableShape(rows=size, width=embedding_dim, layout=layout),
        base_rate=0.5,
        metrics={"auc": 0.5},
        shares={field.name: FieldStatistics(unseen=0.01, missing=0) for field in schema.fields},
        example=rows[0],
    ).model_copy(update=metadata_overrides)
    with create_staging_directory(model_directory) as staging:
        save_graphs(graph, staging)
        np.save(staging / bundle.VOCABULARY_FILE, index.entries)
        np.save(staging / bundle.EMBEDDING_TABLE_FILE, table)
        samples = {"rows": rows[:8], "probabilities": expected.tolist()}
        (staging / bundle.SAMPLES_FILE).write_text(json.dumps(samples))
        return bundle.commit_bundle(bundle.write_manifest(staging, metadata)).manifest.version
