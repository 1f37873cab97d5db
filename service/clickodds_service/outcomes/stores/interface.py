"""The storage operations that the join needs. All of them block, and raise UnavailableError."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

Stream = Literal["scored", "outcomes", "joined"]
STREAMS: tuple[Stream, ...] = ("scored", "outcomes", "joined")
READ_BATCH_BYTES = 8 * 2**20
READ_BATCH_ENTRY_COUNT = 256
LEASE_SECONDS = 5


class Entry(NamedTuple):
    id: int
    """Microseconds since the epoch when it was appended, increased if necessary to be unique."""
    payload: bytes


class StreamExtent(NamedTuple):
    first_id: int = 0
    """0 if the stream is empty."""
    size_bytes: int = 0


def get_time_id(seconds_ago: float = 0) -> int:
    return int((time.time() - seconds_ago) * 1e6)


class OutcomeStore(Protocol):
    """One model's streams, named values and leases. Reading an unused store creates nothing."""

    def append_entries(self, stream: Stream, payloads: Sequence[bytes], max_bytes: int) -> bool:
        """Append atomically, and for outcomes durably.

        At `max_bytes`, the scored stream drops its oldest entries, and the others return False.
        """

    def read_entries(self, stream: Stream, after_id: int) -> list[Entry]:
        """Return the next entries, up to about `READ_BATCH_BYTES`."""

    def claim_outcomes(self) -> list[Entry]:
        """Return the oldest outcome entries. They are returned again until they are committed."""

    def commit_join(
        self, previous: bytes, checkpoint: bytes, payload: bytes, outcome_ids: Sequence[int]
    ) -> int | None:
        """Atomically replace the checkpoint, append a joined entry and delete consumed outcomes.

        Returns:
            The entry's id, or None without any change if the value "checkpoint" is not `previous`.
        """

    def replace_payload(self, stream: Stream, entry: Entry, payload: bytes) -> None:
        """Do nothing if the entry has changed or is gone."""

    def purge_deleted_data(self) -> None:
        """Remove replaced and deleted payloads from the write-ahead log, where that is possible."""

    def trim_stream(self, stream: Stream, before_id: int) -> None: ...

    def get_extent(self, stream: Stream) -> StreamExtent: ...

    def read_value(self, name: str) -> bytes:
        """A missing value is empty."""

    def swap_value(self, name: str, previous: bytes | None, value: bytes) -> bool:
        """Write `value` if the stored value is `previous`, or if `previous` is None."""

    def renew_lease(self, name: str, owner: str, seconds: float) -> bool:
        """Acquire or extend a lease, unless another owner holds it. 0 seconds releases it."""


def iterate_entries(store: OutcomeStore, stream: Stream, after_id: int = 0) -> Iterator[Entry]:
    """Stops at entries that are appended during the iteration, so it ends under any load."""
    end_id = get_time_id()
    while entries := store.read_entries(stream, after_id):
        yield from entries
        if (after_id := entries[-1].id) > end_id:
            return


class Lease:
    """Elects one process among all replicas. It expires if it is not renewed in time."""

    def __init__(self, store: OutcomeStore, name: str, seconds: float = LEASE_SECONDS) -> None:
        self._store, self._name, self._seconds = store, name, seconds
        self._owner = uuid.uuid4().hex

    def try_acquire(self) -> bool:
        """Acquire or renew the lease, and return whether this object holds it."""
        return self._store.renew_lease(self._name, self._owner, self._seconds)

    def release(self) -> None:
        self._store.renew_lease(self._name, self._owner, 0)
