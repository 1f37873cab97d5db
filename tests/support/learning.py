"""A model that predicts from counts alone, and a joined stream without a join."""

import json
import time
from contextlib import suppress

import msgspec
import numpy as np
import psutil
from onnx import TensorProto, helper, numpy_helper

from clickodds.artifacts import bundle
from clickodds.artifacts.manifest import (
    BundleMetadata,
    CountSettings,
    DataSummary,
    FieldStatistics,
    TableShape,
    Target,
)
from clickodds.features.counts import decode_counts
from clickodds.features.vocabulary import Vocabulary, get_first_value_id
from clickodds.filesystem import create_staging_directory
from clickodds.inference.onnx_session import COUNTS_INPUT, EMBEDDINGS_INPUT, PROBABILITY_OUTPUT
from clickodds.inputs.python_reader import read_rows
from clickodds.schema.fields import Field, Schema
from clickodds_service.outcomes.messages import (
    EVENT_DTYPE,
    JoinEntry,
    Stage,
    compute_label_id,
    encode_message,
)
from clickodds_service.outcomes.rows.block import RowBlock
from clickodds_service.outcomes.rows.packer import RowFormat, RowPacker

SCHEMA = Schema(fields=(Field(name="campaign"), Field(name="site")))
BASE_RATE, PRIOR_COUNT = 0.1, 50


def _build_graph(target_count, sign):
    priors = PRIOR_COUNT * np.array([[1 - BASE_RATE], [BASE_RATE]], np.float32)
    base_logit = np.log(BASE_RATE / (1 - BASE_RATE))
    constants = {
        "campaign": np.array(0),
        "priors": priors,
        "signs": np.array([-sign, sign], np.float32),
        "offset": np.float32((1 - sign) * base_logit),
        "shape": np.array([-1, target_count] if target_count > 1 else [-1]),
    }
    nodes = [
        helper.make_node("Gather", [COUNTS_INPUT, "campaign"], ["selected"], axis=2),
        helper.make_node("Add", ["selected", "priors"], ["smoothed"]),
        helper.make_node("Log", ["smoothed"], ["logs"]),
        helper.make_node("MatMul", ["signs", "logs"], ["log_odds"]),
        helper.make_node("Add", ["log_odds", "offset"], ["logits"]),
        helper.make_node("Sigmoid", ["logits"], ["rates"]),
        helper.make_node("Reshape", ["rates", "shape"], [PROBABILITY_OUTPUT]),
    ]
    shapes = {EMBEDDINGS_INPUT: ["rows", 2, 1], COUNTS_INPUT: ["rows", 2, 2, target_count]}
    graph = helper.make_graph(
        nodes,
        "counts",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()],
        [helper.make_tensor_value_info(PROBABILITY_OUTPUT, TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def add_count_version(model_directory, labels=("click",), sign=1, **count_settings):
    """It predicts the campaign's smoothed rate. With `sign` -1, counts make it worse."""
    row = {"campaign": "a", "site": "a"}
    table = np.zeros((get_first_value_id(2), 1 + 2 * len(labels)), np.float32)
    targets = tuple(Target(label=label, base_rate=BASE_RATE) for label in labels)
    metadata = BundleMetadata(
        model="statistics",
        label=labels[0],
        targets=targets if len(labels) > 1 else (),
        inputs=SCHEMA,
        table=TableShape(
            rows=len(table), width=table.shape[1], layout="fields", count_columns=2 * len(labels)
        ),
        base_rate=BASE_RATE,
        shares=dict.fromkeys(row, FieldStatistics(unseen=0, missing=0)),
        example=row,
        reading=DataSummary(time="time", counting=CountSettings(smoothing=1, **count_settings)),
    )
    expected = [BASE_RATE] * len(labels) if len(labels) > 1 else BASE_RATE
    with create_staging_directory(model_directory) as staging:
        graph = _build_graph(len(labels), sign)
        (staging / bundle.NETWORK_FILE).write_bytes(graph.SerializeToString())
        np.save(staging / bundle.VOCABULARY_FILE, Vocabulary.build(np.empty(0, "u8"), 2).entries)
        np.save(staging / bundle.EMBEDDING_TABLE_FILE, table)
        samples = {"rows": [row], "probabilities": [expected]}
        (staging / bundle.SAMPLES_FILE).write_text(json.dumps(samples))
        return bundle.commit_bundle(bundle.write_manifest(staging, metadata)).manifest.version


def read_counts(predictor, rows):
    """Return [row_count, 2, target_count]: the negatives and positives of each row's campaign."""
    scorer = predictor.scorer
    ids = scorer.encode(next(read_rows(scorer.encoder, rows))).ids[:, 0]
    return decode_counts(predictor.embedding_table[ids], len(scorer.labels))


def find_learners(server):
    """Return the learner processes of `serve --learn`."""
    learners, worker_pids = [], server.get_worker_pids()
    for child in psutil.Process(server.process.pid).children():
        with suppress(psutil.Error):
            if "spawn_main" in " ".join(child.cmdline()) and child.pid not in worker_pids:
                learners.append(child)
    return learners


class JoinedStreamWriter:
    def __init__(self, store, manifest):
        self._store, self._format, self._label = store, RowFormat(manifest, []), manifest.label
        self._event_count = self._row_count = 0

    def add_rows(self, rows, clicks, stages=(Stage.SHOWN, Stage.POSITIVE, Stage.MATURE)):
        """Return a function that releases further stages of the same rows."""
        sequences, clicks = self._row_count + np.arange(len(rows)), np.asarray(clicks, bool)
        self._row_count += len(rows)
        objects = [msgspec.Raw(msgspec.json.encode(row | {"request_id": "r"})) for row in rows]
        batch, packer = self._format.encoder.json_reader.read_objects(objects), RowPacker()
        packer.add_rows(self._format, batch, None, np.empty(0, np.float32), time.time(), 0)
        block = RowBlock.concatenate(packer.pop_blocks())

        def release_stages(*released_stages):
            for stage in released_stages:
                mask = clicks | (stage in (Stage.SHOWN, Stage.MATURE))
                events = np.zeros(mask.sum(), EVENT_DTYPE)
                events["sequence"], events["stage"] = sequences[mask], stage
                events["shown_time"] = block.rows["time"][mask]
                delays = np.where(clicks[mask] & (stage != Stage.SHOWN), 0, np.nan).astype("f4")
                selected = RowBlock(block.rows[mask], block.data, block.layouts)
                delays_by_label = {compute_label_id(self._label): delays}
                entry = JoinEntry(self._event_count, events, selected, delays_by_label)
                self._event_count += len(events)
                assert self._store.append_entries("joined", [encode_message(entry)], 2**40)

        release_stages(*stages)
        return release_stages
