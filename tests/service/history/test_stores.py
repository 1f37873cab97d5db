"""Contract tests that every history store must pass."""

import asyncio
import random
import time
from itertools import permutations

import pytest

from clickodds.errors import UnavailableError
from clickodds.history.events import MAX_TIMESTAMP
from clickodds_service.history.redis_integrity import IntegrityMonitor
from clickodds_service.history.redis_store import RedisHistoryStore
from clickodds_service.history.sqlite_store import SqliteHistoryStore
from clickodds_service.history.store import RetentionPolicy, encode_event_id
from clickodds_service.redis.connection import RedisConnection

MAX_HASH = 2**64 - 1
USER_A, USER_B = 1, MAX_HASH


def encode_event(timestamp, item=1, body=None):
    return encode_event_id(timestamp, item) + (body or b"%d:%d" % (timestamp, item))


class SyncHistoryStore:
    """A blocking adapter for a history store."""

    def __init__(self, store, runner):
        self.store, self._run = store, runner.run

    def add_events(self, events_by_user):
        return self._run(self.store.add_events(events_by_user))

    def delete_history(self, user):
        return self._run(self.store.delete_history(user))

    def fetch_recent_events(self, keys, limit):
        return self._run(self.store.fetch_recent_events(keys, limit))

    def fetch_history(self, user, end_timestamp=MAX_TIMESTAMP, limit=100):
        return self.fetch_recent_events([(user, end_timestamp)], limit)


@pytest.fixture
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(params=["sqlite", "redis", "cluster"])
def connection(request, runner):
    """None for SQLite."""
    if request.param == "sqlite":
        yield None
        return
    if request.param == "cluster":
        url = request.getfixturevalue("cluster_nodes")[0].url
    else:
        url = request.getfixturevalue("redis_server").url
    connection = RedisConnection(url, timeout_seconds=5)
    with connection.sync_client() as client:
        client.ping()
    yield connection
    runner.run(connection.aclose())
    connection.close()


@pytest.fixture
def open_store(connection, runner, tmp_path):
    def open_store(max_events=100, ttl_seconds=60, model_name="ctr"):
        retention = RetentionPolicy(max_events, ttl_seconds)
        if connection:
            store = RedisHistoryStore(IntegrityMonitor(connection, model_name, None), retention)
        else:
            store = SqliteHistoryStore(tmp_path / f"{model_name}.db", retention)
        return SyncHistoryStore(store, runner)

    return open_store


def test_events_are_visible_to_other_workers_but_not_other_models(open_store):
    writer, reader = open_store(), open_store()
    assert reader.fetch_history(USER_A) == []
    assert writer.add_events({USER_A: [encode_event(5)], USER_B: [encode_event(6)]}) == 2
    assert (reader.fetch_history(USER_A), reader.fetch_history(USER_B)) == ([b"5:1"], [b"6:1"])
    assert open_store(model_name="other").fetch_history(USER_A) == []
    assert writer.add_events({}) == 0


def test_add_events_is_idempotent(open_store):
    store = open_store()
    assert [store.add_events({USER_A: [encode_event(5)] * 2}) for _ in range(2)] == [1, 0]
    assert store.fetch_history(USER_A) == [b"5:1"]


def test_versions_of_an_event_merge_identically_in_any_order(open_store):
    store = open_store()
    bodies = [
        b'{"like": 0, "hide": "no", "title": null}',
        b'{"like": true, "item": 12345678901234567890}',
        b'{"like": false, "hide": 1.0, "title": "soup"}',
    ]
    expected = b'{"hide":1.0,"item":12345678901234567890,"like":true,"title":"soup"}'
    for user, order in enumerate(permutations(bodies), 1):
        events = [encode_event(5, body=body) for body in (*order, order[0])]
        batches = [events] if user % 2 else [[event] for event in events]
        assert sum(store.add_events({user: batch}) for batch in batches) == 1
        assert store.fetch_history(user) == [expected]


def test_concurrent_versions_of_an_event_are_all_merged(open_store, runner):
    stores = [open_store() for _ in range(8)]

    async def add_versions():
        events = [encode_event(5, body=b'{"flag%d":1}' % index) for index in range(8)]
        pairs = zip(stores, events, strict=True)
        await asyncio.gather(*(each.store.add_events({USER_A: [event]}) for each, event in pairs))

    runner.run(add_versions())
    assert stores[0].fetch_history(USER_A)[0].count(b"flag") == 8


def test_out_of_order_events_are_sorted_and_oldest_are_evicted(open_store):
    store, rng = open_store(max_events=20), random.Random(0)
    event_ids = [
        (timestamp, item)
        for timestamp in (-7, 0, 255, 256, 2**41)
        for item in (1, 255, 256, 2**63, MAX_HASH)
    ]
    arrivals = rng.choices(event_ids, k=30) + rng.sample(event_ids, len(event_ids))
    events = [encode_event(*event_id) for event_id in arrivals]
    for start in range(0, len(events), 4):
        store.add_events({USER_A: events[start : start + 4]})
    bodies = [b"%d:%d" % event_id for event_id in event_ids]
    assert store.fetch_history(USER_A) == bodies[:4:-1]
    assert store.fetch_history(USER_A, end_timestamp=256, limit=3) == bodies[14:11:-1]


def test_one_call_handles_many_users(open_store):
    store, users = open_store(), range(1, 150)
    events_by_user = {user: [encode_event(user), encode_event(0)] for user in users}
    assert store.add_events(events_by_user) == 2 * len(users)
    expected = [b"%d:1" % user for user in users]
    assert store.fetch_recent_events([(user, 999) for user in users], 1) == expected


def test_history_expires_by_last_write_time(open_store):
    store = open_store()
    open_store(ttl_seconds=0.05).add_events({USER_A: [encode_event(1)]})
    open_store(ttl_seconds=2).add_events({USER_B: [encode_event(1)]})
    store.add_events({USER_B: [encode_event(2)]})
    time.sleep(0.1)
    assert (store.fetch_history(USER_A), store.fetch_history(USER_B)) == ([], [b"2:1", b"1:1"])
    store.add_events({USER_A: [encode_event(3)]})
    assert store.fetch_history(USER_A) == [b"3:1"]


def test_write_resets_ttl_of_earlier_events(open_store):
    store = open_store()
    store.add_events({USER_A: [encode_event(1)]})
    open_store(ttl_seconds=0.05).add_events({USER_A: [encode_event(2)]})
    time.sleep(0.1)
    assert store.fetch_history(USER_A) == []


def test_delete_history_affects_only_one_user(open_store):
    store = open_store()
    store.add_events({USER_A: [encode_event(1), encode_event(2)], USER_B: [encode_event(1)]})
    assert [store.delete_history(USER_A), store.delete_history(USER_A)] == [2, 0]
    assert (store.fetch_history(USER_A), store.fetch_history(USER_B)) == ([], [b"1:1"])


def test_sqlite_files_do_not_retain_deleted_events(tmp_path, runner):
    store = SqliteHistoryStore(tmp_path / "history.db", RetentionPolicy(9, 9))

    def is_secret_on_disk():
        return any(b"a secret" in path.read_bytes() for path in tmp_path.iterdir())

    runner.run(store.add_events({USER_A: [encode_event(1, body=b"a secret")]}))
    assert is_secret_on_disk()
    runner.run(store.delete_history(USER_A))
    assert not is_secret_on_disk()


def test_sqlite_store_raises_unavailable_error_for_corrupt_file(tmp_path):
    (tmp_path / "history.db").write_bytes(b"no database" * 100)
    with pytest.raises(UnavailableError, match="not a database"):
        SqliteHistoryStore(tmp_path / "history.db", RetentionPolicy(9, 9))
