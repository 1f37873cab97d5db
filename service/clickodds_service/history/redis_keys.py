"""The Redis keys of one model's histories."""

from dataclasses import dataclass

from clickodds_service.history.store import EVENT_ID_BYTES

INDEX_SHARD_COUNT = 64
INDEX_SENTINEL = "intact"
"""A member of every index shard, so that an evicted shard differs from one with no users."""
GAP_MARKER = bytes(EVENT_ID_BYTES) + b"{}"
"""The lowest member of a history whose earlier events were lost."""


@dataclass(frozen=True)
class HistoryKeys:
    """The keys have no hash tag, so a cluster distributes them over its nodes."""

    model_name: str

    @property
    def state(self) -> str:
        return f"clickodds:{self.model_name}:history-state"

    @property
    def history_prefix(self) -> str:
        return f"clickodds:{self.model_name}:history:"

    @property
    def index_shards(self) -> list[str]:
        return [self.get_index_shard(shard) for shard in range(INDEX_SHARD_COUNT)]

    def get_history(self, user_hash: int) -> str:
        return f"{self.history_prefix}{user_hash:016x}"

    def get_index_shard(self, user_hash: int) -> str:
        """A sorted set of the users that have a history, scored by its expiry time."""
        return f"clickodds:{self.model_name}:history-index:{user_hash % INDEX_SHARD_COUNT}"
