"""The model and the synthetic requests that every server is measured on."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from benchmarks.bodies import JSON_HEADERS
from clickodds import Predictor
from clickodds.artifacts.versions import list_versions
from clickodds_training.data.synthetic import SyntheticDataGenerator

OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "results" / "serving"
MODEL_DIRECTORY = OUTPUT_DIRECTORY / "fnn"
# As many values as the full iPinYou log has, nearly all of them in these three fields.
_LARGE_FIELDS = {"IP": 705_000, "slotid": 178_000, "domain": 56_500}
_TRAINING_ROWS = 800_000
CANDIDATE_FIELDS = ["creative", "advertiser", "slotwidth", "slotheight"]


def _generate_frame(row_count, seed, *, every_value=False):
    """Generate rows. Squaring a uniform variate gives each field a long-tailed distribution."""
    frame, _ = SyntheticDataGenerator().generate_frame(row_count, seed)
    random = np.random.default_rng(seed)
    for name, count in _LARGE_FIELDS.items():
        numbers = (random.random(row_count) ** 2 * count).astype(np.int64)
        if every_value:
            numbers[:count] = np.arange(count)
        number = pl.Series(numbers)
        if name == "IP":
            text = pl.format("{}.{}.{}.*", 20 + number // 65536, number // 256 % 256, number % 256)
        else:
            text = pl.format("mm_{}_{}", 10_000_000 + number, 3_000_000 + number * 7)
        frame = frame.with_columns(text.alias(name))
    return frame.cast(pl.String)


def prepare_model():
    """Train a 16-field FNN of 300 and 100 units, once, and write its vocabulary for the peers."""
    if (OUTPUT_DIRECTORY / "vocabulary.json").exists():
        return
    frame = _generate_frame(_TRAINING_ROWS, 0, every_value=True)
    if not list_versions(MODEL_DIRECTORY):
        from clickodds_training import train

        options = {"min_count": 1, "validation_share": 0.002, "effort": 0, "refit": False}
        train(
            frame,
            MODEL_DIRECTORY,
            statistics=False,  # The peers' scorer has no crosses and no dense inputs.
            epochs=1,
            factors=10,
            hidden=(300, 100),
            quiet=True,
            **options,
            report=False,
        )
    scorer = Predictor.load(MODEL_DIRECTORY).scorer
    vocabulary = {}
    for index, name in enumerate(scorer.manifest.inputs.columns):
        values = frame[name].unique()
        ids = scorer.encode(scorer.encoder.read_table(values.to_frame())).ids[:, index].tolist()
        vocabulary[name] = dict(zip(values, ids, strict=True))
    (OUTPUT_DIRECTORY / "vocabulary.json").write_text(json.dumps(vocabulary))


def encode_json_request(content):
    return msgspec.json.encode(content), JSON_HEADERS


@dataclass
class RequestSet:
    """Requests for one route, each with its expected scores."""

    name: str
    path: str
    messages: list[tuple[bytes, dict[str, str]]]
    """(body, headers) pairs."""
    expected: np.ndarray
    """[request_count, rows_per_request]"""
    read_scores: object = None

    @property
    def rows_per_request(self):
        return self.expected.shape[1]

    def parse_scores(self, response):
        if self.read_scores:
            return self.read_scores(response)
        content = response.json()
        return content.get("probabilities") or [content["probability"]]

    def list_requests(self):
        return [(self.path, *message) for message in self.messages]

    @cached_property
    def file(self):
        """The input of wrk's script: serialized requests, each preceded by its length."""
        path = OUTPUT_DIRECTORY / f"{self.name}.requests"
        with path.open("wb") as file:
            for route, body, headers in self.list_requests():
                lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
                head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\n{lines}".encode()
                request = b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body)
                file.write(b"%d\n%b" % (len(request), request))
        return path


class Workload:
    def __init__(self, rows=200_000):
        """The default `rows` has more distinct ids than a cache of 10% of the table holds."""
        prepare_model()
        self.predictor = Predictor.load(MODEL_DIRECTORY)
        self.frame = _generate_frame(rows, 1).select(self.predictor.manifest.inputs.columns)
        self.rows = self.frame.to_dicts()
        self.scores = self.predictor.predict(self.frame)

    @cached_property
    def single_requests(self):
        bodies = [encode_json_request({"fields": row}) for row in self.rows]
        return RequestSet("single", "/v1/predict", bodies, self.scores[:, None])

    def build_batch_requests(self, size):
        starts = range(0, len(self.rows), size)
        bodies = [
            encode_json_request({"rows": self.rows[start : start + size]}) for start in starts
        ]
        return RequestSet(
            f"batch-{size}", "/v1/predict/batch", bodies, self.scores.reshape(-1, size)
        )

    def build_rank_requests(self, size):
        bodies, merged = [], []
        for start in range(0, min(len(self.rows), 4000 * size), size):
            context = {k: v for k, v in self.rows[start].items() if k not in CANDIDATE_FIELDS}
            candidates = self.frame[start : start + size].select(CANDIDATE_FIELDS).to_dicts()
            bodies.append(encode_json_request({"context": context, "candidates": candidates}))
            merged += [context | candidate for candidate in candidates]
        expected = self.predictor.predict(merged).reshape(-1, size)
        return RequestSet(f"rank-{size}", "/v1/rank", bodies, expected)
