"""Synchronous and asynchronous clients for one Redis server or cluster, with optional TLS.

Every failure is raised as an UnavailableError that includes the address but never the password.
"""

import asyncio
import functools
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast
from urllib.parse import urlparse

import redis
import redis.asyncio
import redis.asyncio.retry
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import AuthenticationError, ClusterError, RedisClusterException, RedisError
from redis.retry import Retry

from clickodds.errors import InputError, UnavailableError
from clickodds_service.settings import Settings

Result = TypeVar("Result")

_TLS_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_check_hostname"}
_BASE_OPTIONS = {"host", "port", "path", "db", "username", "password"}
_CLIENT_ERRORS = (RedisError, RedisClusterException, TimeoutError)
_OUTAGE_ERRORS = (
    redis.ConnectionError,
    redis.TimeoutError,
    ClusterError,
    RedisClusterException,
    TimeoutError,
)
_SYNC_TIMEOUT_SECONDS = 1
_MAX_CONCURRENT_CALLS = 16
_QUEUE_TIMEOUT_MULTIPLIER = 5


class RedisDownError(UnavailableError):
    """Redis is unreachable or timed out, as opposed to returning an error response."""


def _parse_redis_url(url: str) -> dict[str, Any]:
    """Errors never quote the URL, because any part of a malformed URL may be the password."""
    try:
        options: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call]
        if url.count("@") > urlparse(url).netloc.count("@"):
            raise ValueError
    except ValueError:
        raise InputError(
            "the Redis URL must have the form redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or "
            "rediss:// for TLS, with any / ? # or @ in the password percent-encoded"
        ) from None
    uses_tls = options.pop("connection_class", None) is redis.SSLConnection
    if options.keys() - _BASE_OPTIONS - (_TLS_OPTIONS if uses_tls else set()):
        raise InputError(
            "the Redis URL has an unsupported option; supported, with rediss:// only: "
            + ", ".join(sorted(_TLS_OPTIONS))
        )
    if "path" in options:
        options["unix_socket_path"] = options.pop("path")
    else:
        options = {"host": "localhost", "port": 6379} | options
    return options | {"ssl": uses_tls, "protocol": 2, "driver_info": None}


class RedisConnection:
    """Connects lazily, and acts as a circuit breaker for asynchronous calls.

    Cluster clients are typed as single-server clients, since the commands used are identical.
    """

    def __init__(self, url: str, timeout_seconds: float = 0.2) -> None:
        self._options = options = _parse_redis_url(url)
        self.address = options.get("unix_socket_path") or f"{options['host']}:{options['port']}"
        self.is_cluster = False
        """Valid after the first successful call."""
        self._timeout_seconds = timeout_seconds
        self._client: redis.Redis | None = None
        self._async_client: redis.asyncio.Redis | None = None
        self._connect_lock = threading.Lock()
        self._call_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._outage_message: str | None = None

    @contextmanager
    def sync_client(self) -> Iterator[redis.Redis]:
        """Yield the blocking client. It bypasses the circuit breaker, and success resets it."""
        try:
            yield self._client or self._connect()
        except _CLIENT_ERRORS as error:
            raise self._translate_error(error) from None
        self._outage_message = None

    async def run_async(
        self,
        operation: Callable[[redis.asyncio.Redis], Awaitable[Result]],
        extra_timeout_seconds: float = 0,
    ) -> Result:
        """Run `operation` with a timeout, or fail immediately during an outage.

        The outage ends when a call through `sync_client` succeeds, such as a reconciler's poll.
        """
        enqueue_time = time.monotonic()
        async with self._call_semaphore:
            if time.monotonic() - enqueue_time > _QUEUE_TIMEOUT_MULTIPLIER * self._timeout_seconds:
                raise UnavailableError(f"too many requests are waiting for Redis at {self.address}")
            if self._outage_message or self._async_client is None:
                raise RedisDownError(
                    self._outage_message or f"Redis at {self.address} is not connected yet"
                )
            try:
                async with asyncio.timeout(self._timeout_seconds + extra_timeout_seconds):
                    return await operation(self._async_client)
            except _CLIENT_ERRORS as error:
                raise self._translate_error(error) from None

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    async def aclose(self) -> None:
        if self._async_client is not None:
            await self._async_client.aclose()

    def _connect(self) -> redis.Redis:
        sync_options: dict[str, Any] = self._options | {
            "socket_timeout": _SYNC_TIMEOUT_SECONDS,
            "socket_connect_timeout": _SYNC_TIMEOUT_SECONDS,
        }
        with redis.Redis(**sync_options, retry=Retry(NoBackoff(), 0)) as probe:
            is_cluster = b"cluster" in probe.execute_command("HELLO", 2)
        retry_count = int(is_cluster)  # One retry follows the redirect after a slot migration.
        cluster_options: dict[str, Any] = {"dynamic_startup_nodes": False} if is_cluster else {}
        sync_class: Any = redis.RedisCluster if is_cluster else redis.Redis
        async_class: Any = redis.asyncio.RedisCluster if is_cluster else redis.asyncio.Redis
        if self._options["ssl"]:  # Preload the certificates, which would block the event loop.
            tls_options = {
                name: self._options[name] for name in _TLS_OPTIONS & self._options.keys()
            }
            redis.asyncio.SSLConnection(**tls_options).ssl_context.get()
        with self._connect_lock:
            if self._client is None:
                client = sync_class(
                    **sync_options, **cluster_options, retry=Retry(NoBackoff(), retry_count)
                )
                self._async_client = async_class(
                    **self._options,
                    **cluster_options,
                    retry=redis.asyncio.retry.Retry(NoBackoff(), retry_count),
                    socket_timeout=None,
                )
                self.is_cluster, self._client = is_cluster, client
            return cast(redis.Redis, self._client)

    def _translate_error(self, error: Exception) -> UnavailableError:
        """Redact the password, and open the circuit breaker if `error` indicates an outage."""
        message = str(error) or "timed out"
        if password := self._options.get("password"):
            message = message.replace(password, "***")
        authentication_failed = isinstance(error, AuthenticationError) or "CERTIFICATE" in message
        if authentication_failed or not isinstance(error, _OUTAGE_ERRORS):
            return UnavailableError(f"Redis at {self.address} rejected the request: {message}")
        self._outage_message = f"Redis at {self.address} is unavailable: {message}"
        return RedisDownError(self._outage_message)


_get_cached_connection = functools.cache(RedisConnection)


def get_shared_connection(settings: Settings) -> RedisConnection | None:
    """Return the process-wide connection, or None if `settings.redis` is not set. Does no I/O."""
    if settings.redis is None:
        return None
    return _get_cached_connection(settings.redis.get_secret_value(), settings.redis_seconds)
