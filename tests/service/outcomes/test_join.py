"""The join over both stores, in one process."""

import time
from collections import Counter

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest

from clickodds.errors import ConflictError, InputError
from clickodds.history.events import hash_user_id
from clickodds_service.codecs.outcomes import decode_outcomes
from clickodds_service.observability.erasure import Erasure
from clickodds_service.outcomes.join.erasure import erase_stream_rows, find_table_rows
from clickodds_service.outcomes.join.joiner import Joiner
from clickodds_service.outcomes.join.parquet_log import ParquetLog
from clickodds_service.outcomes.messages import Stage, encode_message
from clickodds_service.outcomes.reader import read_joined_rows
from clickodds_service.outcomes.rows.packer import RowFormat, RowPacker
from clickodds_service.outcomes.stores.interface import STREAMS, Lease, iterate_entries
from clickodds_service.outcomes.stores.redis_store import RedisOutcomeStore
from clickodds_service.outcomes.stores.sqlite_store import SqliteOutcomeStore
from clickodds_service.redis.connection import RedisConnection
from clickodds_service.repository.factory import create_local_storage
from clickodds_service.rollout.reconciler import RolloutReconciler
from clickodds_service.settings import Settings
from clickodds_training.evaluation.metrics import compute_metrics
from tests.support.processes import Redis
from tests.support.random_model import add_version, generate_rows

LABELS = ("click", "conversion")
WINDOW_SECONDS = 100


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("join")
    version = add_version(directory / "model", labels=LABELS, funnel=True)
    storage = create_local_storage("model", directory / "model", directory / "state")
    return RolloutReconciler(storage, Settings(), directory).load_model(version)


@pytest.fixture(scope="module")
def redis_server():
    with Redis() as server:
        yield server


class JoinDriver:
    def __init__(self, store, model):
        self.store, self.model = store, model
        self.row_format = RowFormat(model.manifest, [])
        self.restart_join()

    def restart_join(self, **settings):
        self.settings = Settings(label_window_seconds=WINDOW_SECONDS, **settings)
        self.joiner = Joiner(self.store, self.settings)

    def score_rows(self, rows, probabilities=None, context=None):
        def read_rows(objects):
            raw_rows = [msgspec.Raw(msgspec.json.encode(each)) for each in objects]
            return self.row_format.encoder.json_reader.read_objects(raw_rows)

        if probabilities is None:
            probabilities = np.full((len(rows), 2), 0.25, np.float32)
        packer, context = RowPacker(), context and read_rows([context])
        packer.add_rows(self.row_format, read_rows(rows), context, probabilities, time.time(), 0)
        payloads = list(map(encode_message, packer.pop_blocks()))
        self.store.append_entries("scored", payloads, self.settings.outcome_buffer_bytes)

    def send_outcomes(self, *outcomes):
        body = msgspec.json.encode({"outcomes": outcomes})
        batch, _ = decode_outcomes(body, LABELS, self.model, self.row_format)
        assert self.store.append_entries("outcomes", [encode_message([batch])], 2**30)

    def run_step(self, seconds_later=0):
        self.joiner.join_outcomes(self.store.claim_outcomes(), time.time() + seconds_later)
        self.joiner.trim_entries(self.joiner.select_expired_entries())
        return self.joiner.compute_status()

    def read_events(self, *columns):
        events, batch = [], read_joined_rows(self.store)
        while batch.tables:
            events += [tuple(map(row.get, columns)) for row in batch.tables[0].table.to_pylist()]
            batch = read_joined_rows(self.store, batch.cursor)
        return events


@pytest.fixture(params=["sqlite", "redis"])
def driver(request, model, redis_server, tmp_path):
    if request.param == "sqlite":
        yield JoinDriver(SqliteOutcomeStore(tmp_path), model)
        return
    redis_server.client.flushall()
    connection = RedisConnection(redis_server.url)
    yield JoinDriver(RedisOutcomeStore(connection, "model"), model)
    connection.close()


def test_rows_are_released_by_stage_and_late_positives_correct_the_files(driver, tmp_path):
    candidates = [{"request_id": name, "creative": name, "tags": ["x", "é"]} for name in "abc"]
    driver.score_rows([*candidates, {"creative": "d"}], context={"city": 7, "creative": "z"})
    driver.send_outcomes({"request_id": "a", "click": 1}, {"request_id": "a"}, {"request_id": "b"})
    assert driver.run_step().quality == []
    driver.run_step(WINDOW_SECONDS + 1)
    log = ParquetLog(tmp_path / "joined", 2**30)
    log.export_rows(driver.store)
    assert pq.read_table(tmp_path / "joined")["click"].to_pylist() == [1, 0]
    driver.send_outcomes({"request_id": "b", "conversion": True}, {"request_id": "a", "click": 1})
    status = driver.run_step()

    assert driver.read_events("clickodds_id", "clickodds_stage", *LABELS) == [
        ("a", Stage.SHOWN, 0, 0),
        ("b", Stage.SHOWN, 0, 0),
        ("a", Stage.POSITIVE, 1, 0),
        ("a", Stage.MATURE, 1, 0),
        ("b", Stage.MATURE, 0, 0),
        ("b", Stage.LATE_POSITIVE, 1, 1),
    ]
    assert status.outcomes == {"joined": 3, "duplicate": 2, "unmatched": 0, "ambiguous": 0}
    assert [(each.rows, each.positives) for each in status.quality] == [(2, 2), (2, 1)]
    for _ in range(2):  # The second export repeats the first, as after a crash.
        driver.store.swap_value("export-cursor", None, b"")
        log.export_rows(driver.store)
        rows = pq.read_table(tmp_path / "joined").to_pylist()
        assert [(row["creative"], row["click"], row["conversion"]) for row in rows] == [
            ("a", 1, 0),
            ("b", 1, 1),
        ]
    assert (rows[0]["city"], rows[0]["tags"], rows[0]["slotprice"]) == ("7", ["x", "é"], None)
    assert rows[0]["clickodds_probability_conversion"] == 0.25
    assert rows[0]["clickodds_label_time_conversion"] is None
    assert rows[1]["clickodds_label_time_conversion"] >= rows[1]["clickodds_shown_time"]


def test_outcomes_without_a_unique_row_wait_and_are_then_counted(driver):
    driver.score_rows([{"creative": "x"}, {"creative": "y"}], context={"request_id": "auction"})
    driver.send_outcomes(*({"request_id": name, "click": 1} for name in ("auction", 5, "f", "?")))
    assert driver.run_step().waiting_outcomes == 4
    driver.restart_join()
    driver.score_rows([{"request_id": 5, "city": "scored"}])
    driver.send_outcomes({"request_id": "f", "fields": {"city": "sent"}}, {"fields": {"city": 1}})
    assert driver.run_step().waiting_outcomes == 2
    status = driver.run_step(driver.settings.outcome_wait_seconds + 1)
    assert status.outcomes == {"joined": 3, "duplicate": 1, "unmatched": 1, "ambiguous": 1}
    assert driver.read_events("city", "click", "clickodds_probability")[-3:] == [
        ("scored", 1, 0.25),
        ("sent", 1, None),
        ("1", 0, None),
    ]


@pytest.mark.parametrize("seed", range(2))
def test_crashes_around_commits_lose_and_repeat_nothing(driver, monkeypatch, seed):
    random, commit_join = np.random.default_rng(seed), driver.store.commit_join

    def commit_with_crashes(*arguments):
        crash_point = random.choice(["before", "after", "none"], p=[0.2, 0.2, 0.6])
        entry_id = None if crash_point == "before" else commit_join(*arguments)
        if crash_point != "none":
            raise InterruptedError
        return entry_id

    def run_step(seconds_later):
        while True:
            try:
                return driver.run_step(seconds_later)
            except InterruptedError:
                driver.restart_join()

    monkeypatch.setattr(driver.store, "commit_join", commit_with_crashes)
    rows = [row | {"request_id": index} for index, row in enumerate(generate_rows(600, seed))]
    probabilities = random.beta(2, 5, (len(rows), 2)).astype(np.float32)
    is_clicked = random.random(len(rows)) < probabilities[:, 0]
    shown = np.flatnonzero(random.random(len(rows)) < 0.7).tolist()
    outcomes = [{"request_id": index} for index in shown]
    outcomes += [{"request_id": index, "click": 1} for index in shown if is_clicked[index]]
    outcomes = random.permutation(outcomes * 2).tolist()
    for step in range(12):
        chunk = slice(50 * step, 50 * step + 50)
        driver.score_rows(rows[chunk], probabilities[chunk])
        driver.send_outcomes(*outcomes[step::12])
        run_step(random.choice([0, WINDOW_SECONDS + 1]))
    status = run_step(WINDOW_SECONDS + 1)

    events = driver.read_events("clickodds_stage", "clickodds_id", "creative", "click")
    expected = Counter((str(index), rows[index]["creative"]) for index in shown)
    for stage in (Stage.SHOWN, Stage.MATURE):
        assert Counter(event[1:3] for event in events if event[0] == stage) == expected
    for stage in (Stage.POSITIVE, Stage.MATURE):
        stages = (stage, Stage.LATE_POSITIVE)
        clicks = [int(event[1]) for event in events if event[0] in stages and event[3]]
        assert sorted(clicks) == [index for index in shown if is_clicked[index]]
    assert sum(status.outcomes.values()) == len(outcomes)
    metrics, quality = (
        compute_metrics(is_clicked[shown], probabilities[shown, 0]),
        status.quality[0],
    )
    assert quality.auc == pytest.approx(metrics["auc"], abs=1e-3)
    assert quality.log_loss == pytest.approx(metrics["log_loss"])
    assert quality.predicted_over_observed == pytest.approx(metrics["predicted_over_observed"])
    assert sum(each.rows * each.observed for each in quality.calibration) == pytest.approx(
        metrics["clicks"]
    )


def test_a_replaced_join_cannot_commit_and_a_lease_has_one_holder(driver):
    driver.send_outcomes({"fields": {"city": 1}})
    stale_joiner, stale_entries = driver.joiner, driver.store.claim_outcomes()
    driver.restart_join()
    driver.run_step()
    with pytest.raises(ConflictError):
        stale_joiner.join_outcomes(stale_entries, time.time())
    assert driver.store.commit_join(b"", b"stale", b"", []) is None

    first, second = Lease(driver.store, "learner"), Lease(driver.store, "learner", 0.05)
    assert [first.try_acquire(), second.try_acquire(), first.try_acquire()] == [True, False, True]
    first.release()
    assert second.try_acquire()
    time.sleep(0.06)
    assert first.try_acquire()


def test_size_limits_close_windows_early_and_report_skipped_events(driver):
    max_bytes, cursor = 100_000, ""
    driver.restart_join(outcome_buffer_bytes=max_bytes)
    for step in range(30):
        ids = [{"request_id": f"{step}-{index}"} for index in range(50)]
        driver.score_rows([row | each for row, each in zip(generate_rows(50), ids, strict=True)])
        driver.send_outcomes(*ids)
        status = driver.run_step()
        cursor = cursor or read_joined_rows(driver.store).cursor
        assert all(driver.store.get_extent(each).size_bytes < 2 * max_bytes for each in STREAMS)
    assert status.rows["closed_early"] > 1000
    assert driver.run_step(WINDOW_SECONDS + 1).rows["mature"] == status.rows["shown"] == 1500
    batch = read_joined_rows(driver.store, cursor)
    assert 50 + batch.skipped_count + len(batch.tables[0].table) == 3000
    driver.send_outcomes({"request_id": "0-0", "click": 1})
    assert driver.run_step().waiting_outcomes == 1
    assert not driver.store.append_entries("joined", [b"x"], 0)


def test_erasure_reaches_the_streams_the_files_and_the_running_join(driver, tmp_path):
    user, log = "user-to-erase", ParquetLog(tmp_path / "joined", 2**30)
    driver.score_rows([{"request_id": index} for index in range(3)], context={"city": user})
    driver.score_rows([{"request_id": 3, "city": "other"}])
    driver.send_outcomes({"request_id": 0}, {"request_id": 3})
    driver.run_step(WINDOW_SECONDS + 1)
    log.export_rows(driver.store)
    driver.send_outcomes({"request_id": 1}, {"fields": {"tags": ["a", user]}})

    erasures = [Erasure(hash_user_id(user))]
    erase_stream_rows(driver.store, erasures, 0)
    log.erase_rows(lambda table: find_table_rows(table, erasures))
    with pytest.raises(ConflictError):
        driver.run_step()
    driver.restart_join()
    driver.run_step(WINDOW_SECONDS + 1)
    log.export_rows(driver.store)
    assert set(driver.read_events("city")) == {("other",)}
    assert pq.read_table(tmp_path / "joined")["city"].to_pylist() == ["other"]
    stored = [each.payload for stream in STREAMS for each in iterate_entries(driver.store, stream)]
    stored += [path.read_bytes() for path in tmp_path.glob("*.sqlite*")]
    assert not any(user.encode() in content for content in stored)


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        ({}, "request_id"),
        ({"request_id": [1]}, "field 'request_id'"),
        ({"request_id": ""}, "missing value"),
        ({"request_id": "a", "click": 2}, "row 1, field 'click'"),
        ({"request_id": "a", "clicks": 1}, "click, conversion"),
        ({"fields": {"slotprice": "high"}}, "row 1, field 'slotprice'"),
        ({"fields": {"city": "x" * 70_000}}, "65535 bytes"),
    ],
)
def test_invalid_outcomes_are_rejected(model, outcome, message):
    body = msgspec.json.encode({"outcomes": [{"request_id": "valid"}, outcome]})
    with pytest.raises(InputError, match=message):
        decode_outcomes(body, LABELS, model, RowFormat(model.manifest, []))
