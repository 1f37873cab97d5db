"""/v1/forget deletes a user's rows from the prediction log of every worker and replica."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from clickodds.history.events import hash_user_id
from clickodds_service.observability.erasure import Erasure, find_erased_rows
from clickodds_service.observability.log_erasure import erase_logged_rows
from clickodds_service.observability.log_rotation import RotatingLogWriter
from clickodds_service.repository.erasure_journals import LocalErasureJournal
from tests.support.processes import ADMIN_HEADERS, Server, wait_until
from tests.support.random_model import add_version

LOG_SETTINGS = {"prediction_log_share": 1, "prediction_log_extras": '["user_id"]'}


def read_users(directory):
    paths = directory.rglob("*.jsonl")
    lines = [line for path in paths for line in path.read_bytes().splitlines()]
    return [json.loads(line)["user_id"] for line in lines]


@pytest.mark.parametrize(
    ("rows", "columns", "expected"),
    [
        ([{"who": "7.0", "city": "1"}, {"who": "8", "city": "7"}], ("who",), {0}),
        ([{"userId": "07", "city": "1"}, {"userId": None, "city": "7"}], (), {0}),
        ([{"email": "7"}, {"email": "1.5e+19"}, {"email": "77"}, {"ids": ["7"]}], (), {0, 3}),
    ],
    ids=["known column", "conventional name", "any column"],
)
def test_rows_are_matched_by_their_user_column(rows, columns, expected):
    assert find_erased_rows(rows, [Erasure(hash_user_id("7"), columns)]) == expected


def test_erasure_loses_no_row_that_is_appended_concurrently(tmp_path):
    writer = RotatingLogWriter(tmp_path, 2**30)

    def append_rows():
        for index in range(500):
            writer.append_lines(b'{"user_id": "ann"}\n{"user_id": "u%d"}\n' % index)

    with ThreadPoolExecutor(1) as pool:
        future, sequence, is_done = pool.submit(append_rows), 0, False
        while not is_done:
            is_done, sequence = future.done(), sequence + 1
            erase_logged_rows(tmp_path, [Erasure(hash_user_id("ann"), sequence=sequence)])
    assert read_users(tmp_path) == [f"u{index}" for index in range(500)]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.jsonl")} == {0o600}


def test_local_journal_orders_erasures_and_tracks_workers(tmp_path):
    journal = LocalErasureJournal(tmp_path)
    assert journal.read_erasures(0) == []
    first, second = (journal.append_erasure(Erasure(2**64 - user, ("who",))) for user in (1, 2))
    assert journal.read_erasures(first) == [Erasure(2**64 - 2, ("who",), second)]
    journal.write_cursor("slow", first)
    journal.write_cursor("fast", second)
    assert journal.list_finished_workers(second) == {"fast"}


def test_forget_reaches_buffered_rows_other_replicas_and_a_stopped_one(redis_server, tmp_path):
    add_version(tmp_path / "ctr")
    body = {"rows": [{"city": 1, "user_id": user} for user in ("ann-4711", "bob")]}
    stopped_log = RotatingLogWriter(tmp_path / "second/ctr", 2**30)
    stopped_log.append_lines(b'{"user_id": "ann-4711"}\n{"user_id": "cy"}\n')

    def start_replica(name):
        arguments = tmp_path / "ctr", "--redis", redis_server.url
        return Server(*arguments, prediction_log=tmp_path / name, ingest_token="in", **LOG_SETTINGS)

    def forget_user(server, user):
        server.post("/v1/forget", json={"user": user}, headers=ADMIN_HEADERS).raise_for_status()

    with start_replica("first") as first:
        forget_user(first, "cy")
        with start_replica("second") as second:
            wait_until(lambda: read_users(tmp_path / "second") == ["ann-4711"])
            for server in (first, second):
                server.post("/v1/predict/batch", json=body).raise_for_status()
            forget_user(first, "ann-4711")
            assert read_users(tmp_path) == ["bob", "bob"]
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert not any(b"ann-4711" in path.read_bytes() for path in files)

        headers = {"authorization": "Bearer in"}
        statuses = {
            path: first.post(path, json=body, headers=headers).status_code
            for path, body in {
                "/v1/feedback": {"events": []},
                "/v1/forget": {"user": "bob"},
                "/admin/reload": {},
                "/admin/accept-history-loss": {},
            }.items()
        }
        # 409: the token is accepted, but this model reads no histories.
        assert list(statuses.values()) == [409, 401, 401, 401]
