"""A history that Redis lost is an error until it is restored or its loss is accepted."""

import asyncio

import pytest

from clickodds.history.events import MAX_TIMESTAMP
from clickodds_service.history.redis_integrity import IntegrityMonitor
from clickodds_service.history.redis_store import RedisHistoryStore
from clickodds_service.history.store import HistoryLostError, RetentionPolicy, encode_event_id
from clickodds_service.redis.connection import RedisConnection, RedisDownError
from tests.support.processes import Redis, wait_until

USER, OTHER_USER, NEW_USER = 1, 2, 3
LOST = "lost"


class Replica:
    """One process's view of the store."""

    def __init__(self, connection, runner, revision_path=None):
        self.monitor = IntegrityMonitor(connection, "feed", revision_path)
        self.monitor.refresh_status()
        self._store, self._run = (
            RedisHistoryStore(self.monitor, RetentionPolicy(9, 600)),
            runner.run,
        )

    def add_events(self, users, timestamp=1, body=b"[]", **options):
        events = {user: [encode_event_id(timestamp, 1) + body] for user in users}
        self._run(self._store.add_events(events, **options))

    def count_events(self, user, limit=5):
        try:
            return len(self._run(self._store.fetch_recent_events([(user, MAX_TIMESTAMP)], limit)))
        except HistoryLostError:
            return LOST

    def delete_history(self, user):
        return self._run(self._store.delete_history(user))


@pytest.fixture
def start_replica():
    connections = []
    with asyncio.Runner() as runner:

        def start_replica(url, revision_path=None):
            connections.append(RedisConnection(url, timeout_seconds=5))
            return Replica(connections[-1], runner, revision_path)

        yield start_replica
        for connection in connections:
            runner.run(connection.aclose())
            connection.close()


@pytest.fixture(params=["single", "cluster"])
def nodes(request):
    if request.param == "cluster":
        return request.getfixturevalue("cluster_nodes")
    return [request.getfixturevalue("redis_server")]


def test_flush_is_an_error_until_restored_or_accepted(start_replica, nodes):
    replica, other_replica = start_replica(nodes[0].url), start_replica(nodes[0].url)
    replica.add_events([USER, OTHER_USER])
    for _ in range(2):
        for node in nodes:
            node.client.flushall()
        assert [other_replica.count_events(user) for user in (USER, NEW_USER)] == [LOST, LOST]
        replica.add_events([USER, OTHER_USER], timestamp=2)
        assert start_replica(nodes[0].url).count_events(USER) == LOST
        replica.add_events([USER], restores=True)
        assert [replica.count_events(user) for user in (USER, OTHER_USER)] == [2, LOST]
        replica.monitor.accept_loss()
        assert [other_replica.count_events(user) for user in (USER, OTHER_USER, NEW_USER)] == [
            2,
            1,
            0,
        ]


def test_loss_is_detected_although_a_new_replica_starts_first(start_replica, redis_server):
    replica = start_replica(redis_server.url)
    replica.add_events([USER])
    redis_server.client.flushall()
    new_replica = start_replica(redis_server.url)
    replica.monitor.refresh_status()
    assert new_replica.count_events(USER) == LOST


def test_loss_is_detected_after_the_service_restarts(start_replica, redis_server, tmp_path):
    replica = start_replica(redis_server.url, tmp_path / "revision.json")
    replica.add_events([USER])
    replica.monitor.save_revision()
    redis_server.client.flushall()
    assert start_replica(redis_server.url, tmp_path / "revision.json").count_events(USER) == LOST


def test_one_lost_history_affects_only_its_user(start_replica, redis_server):
    # Written as layout 1 did, with no index.
    key = f"clickodds:feed:history:{USER:016x}"
    redis_server.client.zadd(key, {encode_event_id(1, 1) + b"[]": 0})
    redis_server.client.expire(key, 600)
    replica = start_replica(redis_server.url)
    replica.add_events([OTHER_USER])
    redis_server.client.delete(key)
    assert [replica.count_events(user) for user in (USER, OTHER_USER, NEW_USER)] == [LOST, 1, 0]
    for timestamp in range(2, 7):
        assert replica.count_events(USER) == LOST
        replica.add_events([USER], timestamp)
    assert (replica.count_events(USER), replica.count_events(USER, limit=6)) == (5, LOST)
    assert (replica.delete_history(USER), replica.count_events(USER)) == (5, 0)


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lru"])
def test_evicted_history_is_never_empty(start_replica, policy):
    with Redis("--maxmemory-policy", policy) as redis:
        replica, users = start_replica(redis.url), range(1, 201)
        replica.add_events(users, body=bytes(4000))
        redis.client.config_set("maxmemory", redis.client.info()["used_memory"] - 400_000)
        redis.client.ping()
        redis.client.config_set("maxmemory", 0)
        assert {replica.count_events(user) for user in users} == {1, LOST}


@pytest.mark.parametrize("last_write", ["add", "delete"])
def test_restart_from_an_earlier_snapshot_is_a_loss(start_replica, last_write):
    with Redis() as redis:
        replica = start_replica(redis.url)
        replica.add_events([USER])
        redis.client.save()
        if last_write == "add":
            replica.add_events([USER], timestamp=2)
        else:
            replica.delete_history(USER)
        redis.stop()
        redis.start()
        redis.wait_until_ready(lambda: redis.log.count("Ready to accept") == 2, [])

        def count_after_reconnecting():
            with replica.monitor.connection.sync_client() as client:
                client.ping()
            return replica.count_events(USER)

        assert wait_until(count_after_reconnecting, ignored_errors=[RedisDownError]) == LOST
        replica.monitor.accept_loss()
        assert replica.count_events(USER) == 1
