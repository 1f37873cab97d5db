"""The scorer that every peer server runs: dictionary lookups, one gather, onnxruntime."""

import json
import os
from pathlib import Path

import numpy as np
import onnxruntime

DIRECTORY = Path(os.environ["BENCH_MODEL"])
VOCABULARY = json.loads((DIRECTORY / "vocabulary.json").read_text())
LOOKUPS = [(name, values.get, 1 + index) for index, (name, values) in enumerate(VOCABULARY.items())]
BUNDLE = max((DIRECTORY / "fnn").glob("2*[0-9a-f]"))
TABLE = np.load(BUNDLE / "table.npy")

_options = onnxruntime.SessionOptions()
_options.intra_op_num_threads = _options.inter_op_num_threads = 1
SESSION = onnxruntime.InferenceSession(BUNDLE / "network.onnx", _options)


def encode_rows(rows):
    return [lookup(row[name], oov_id) for row in rows for name, lookup, oov_id in LOOKUPS]


def run_network(embeddings):
    shaped = embeddings.reshape(-1, len(LOOKUPS), TABLE.shape[1])
    return SESSION.run(None, {"embeddings": shaped})[0].tolist()


def score_rows(rows):
    return run_network(TABLE.take(encode_rows(rows), axis=0)) if rows else []
