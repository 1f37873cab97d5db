"""The attention model and its feedback, on a synthetic feed, with each store of histories."""

import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial

import numpy as np
import polars as pl

from benchmarks.serving.load import PIN_TO_CLIENT_CORE
from benchmarks.serving.targets import start_clickodds
from benchmarks.serving.workload import OUTPUT_DIRECTORY, RequestSet, encode_json_request
from benchmarks.timing import measure_median_seconds
from clickodds import Client, Predictor
from clickodds.artifacts.versions import list_versions
from clickodds_training.history.synthetic import write_feed
from tests.support.processes import CLICKODDS, TOKEN, Redis

FEED, RANKER = OUTPUT_DIRECTORY / "feed", OUTPUT_DIRECTORY / "ranker"
_EVENTS, _USERS, _ITEMS = 250_000, 2500, 20_000
_ROWS_PER_REQUEST_SET, _MAX_BODIES = 50_000, 2000


def _prepare_model():
    if not list_versions(RANKER):
        from clickodds_training import train

        write_feed(FEED, _EVENTS, _USERS, _ITEMS)
        roles = {"label": "like", "user": "user", "item": "item", "feedback": "like,hide"}
        cheap = {"effort": 0, "epochs": 1, "refit": False, "report": False, "quiet": True}
        options = {"model": "attention", "items": FEED / "items.csv", **roles, **cheap}
        train(FEED / "train.csv", RANKER, **options)


def _build_request_sets(history):
    random, ranker, users = (
        np.random.default_rng(0),
        Predictor.load(RANKER),
        history["user"].unique(),
    )

    def build_set(name, path, size, body, one_user=False):
        count = min(_ROWS_PER_REQUEST_SET // size, _MAX_BODIES)
        user_ids = random.integers(len(users), size=(count, 1 if one_user else size))
        user_ids = users.sort().gather(np.broadcast_to(user_ids, (count, size)).ravel())
        rows = pl.DataFrame({"user": user_ids, "item": random.integers(_ITEMS, size=count * size)})
        bodies = [encode_json_request(body(chunk)) for chunk in rows.iter_slices(size)]
        expected = ranker.predict(rows, history=history).reshape(count, size)
        return RequestSet(f"attention-{name}-{size}", path, bodies, expected)

    def build_rank_body(rows):
        return {"context": {"user": rows["user"][0]}, "candidates": rows[["item"]].to_dicts()}

    return [
        build_set("predict", "/v1/predict", 1, lambda rows: {"fields": rows.to_dicts()[0]}),
        build_set("batch", "/v1/predict/batch", 500, lambda rows: {"rows": rows.to_dicts()}),
        *(
            build_set("rank", "/v1/rank", size, build_rank_body, one_user=True)
            for size in (10, 500)
        ),
    ]


def _time_feedback(server, events, repeats):
    """Through the Python client, with events that are all new."""
    remaining = events.iter_rows(named=True)

    def send_events(client, count):
        assert client.feedback([next(remaining) for _ in range(count)]).stored

    with Client(server.url, token=TOKEN) as client:
        jobs = {count: partial(send_events, client, count) for count in (1, 500)}
        for count, seconds in measure_median_seconds(jobs, repeats, calls=10).items():
            print(f"  feedback-{count:<21}{seconds * 1e6:>10,.0f} µs")


def measure_attention(bench):
    _prepare_model()
    request_sets = _build_request_sets(pl.read_csv(FEED / "train.csv"))
    later = pl.read_csv(FEED / "test.csv").sample(fraction=1, shuffle=True, seed=0)
    for store in ("SQLite", "Redis"):
        with ExitStack() as stack:
            if store == "Redis":
                store_options = (
                    "--redis",
                    stack.enter_context(Redis(prefix=PIN_TO_CLIENT_CORE)).url,
                )
            else:
                store_options = ("--state-dir", stack.enter_context(tempfile.TemporaryDirectory()))
            load = [CLICKODDS, "load-history", RANKER, FEED / "train.csv", *store_options]
            subprocess.run(load, check=True, capture_output=True)
            server = stack.enter_context(start_clickodds(RANKER, *store_options))
            bench.time_routes(f"Attention model, {store}", server, request_sets)
            _time_feedback(server, later, min(bench.repeats, 9))
