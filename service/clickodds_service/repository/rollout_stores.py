"""Implementations of `RolloutStore`."""

from pathlib import Path

import pydantic
from filelock import FileLock

from clickodds.errors import NotFoundError, UnavailableError
from clickodds.filesystem import write_atomically
from clickodds_service.redis.connection import RedisDownError
from clickodds_service.redis.model_registry import RedisModelRegistry
from clickodds_service.repository.interfaces import BundleRepository, RolloutUpdate
from clickodds_service.repository.rollout_state import LearningState, Rollout

# KEYS: rollout, versions. ARGV: the expected rollout, the new rollout, the versions that it adds.
# Returns 1 on success, 0 on a conflict, or the name of an added version that is not published.
_COMPARE_AND_SET_SCRIPT = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
for i = 3, #ARGV do
  if redis.call('HEXISTS', KEYS[2], ARGV[i]) == 0 then return ARGV[i] end
end
redis.call('SET', KEYS[1], ARGV[2])
return 1
"""
# KEYS: rollout, versions, pending. ARGV: the expected rollout, the version.
_UNLIST_VERSION_SCRIPT = """
local layout = redis.call('HGET', KEYS[2], ARGV[2])
if not layout or redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('HDEL', KEYS[2], ARGV[2])
redis.call('HSET', KEYS[3], layout, '')
return 1
"""


def _parse_learning_state(text: bytes | None) -> LearningState:
    try:
        return LearningState() if text is None else LearningState.model_validate_json(text)
    except pydantic.ValidationError:
        return LearningState(pause_reason="the stored learning state is corrupt")


class LocalRolloutStore:
    """A JSON file. Replicas that share `state_directory` share the rollout."""

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / "rollout.json"
        self._learning_path = state_directory / "learning.json"

    def read_rollout(self) -> Rollout | None:
        try:
            return Rollout.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except pydantic.ValidationError as error:
            message = f"{self._path} is corrupt; delete it to reset the rollout"
            raise UnavailableError(message) from error

    def update_rollout(self, update: RolloutUpdate) -> Rollout:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._path.with_suffix(".lock")):
            updated = update(self.read_rollout())
            with write_atomically(self._path, durable=True) as temporary_path:
                temporary_path.write_text(updated.model_dump_json())
        return updated

    def read_learning_state(self) -> LearningState:
        path = self._learning_path
        return _parse_learning_state(path.read_bytes() if path.exists() else None)

    def write_learning_state(self, state: LearningState) -> None:
        self._learning_path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(self._learning_path, durable=True) as temporary_path:
            temporary_path.write_text(state.model_dump_json())


class RedisRolloutStore:
    """One Redis key, updated by compare-and-set."""

    def __init__(self, registry: RedisModelRegistry) -> None:
        self._registry = registry
        self._key = registry.get_key("rollout")

    def read_rollout(self) -> Rollout | None:
        with self._registry.sync_client() as client:
            return self._parse_rollout(client.get(self._key))

    def update_rollout(self, update: RolloutUpdate) -> Rollout:
        keys = self._key, self._registry.get_key("versions")
        while True:
            with self._registry.sync_client() as client:
                stored_json = client.get(self._key)
            stored = self._parse_rollout(stored_json)
            updated = update(stored)
            if updated == stored:
                return updated
            # After a flush, the rollout is restored before its versions, so they are not checked.
            added_versions = updated.versions - stored.versions if stored else ()
            arguments = stored_json or "", updated.model_dump_json(), *added_versions
            with self._registry.sync_client() as client:
                result = client.eval(_COMPARE_AND_SET_SCRIPT, 2, *keys, *arguments)
            if isinstance(result, bytes):
                raise NotFoundError(f"version {result.decode()} is not in Redis; publish it")
            if result:
                return updated

    def read_learning_state(self) -> LearningState:
        with self._registry.sync_client() as client:
            return _parse_learning_state(client.get(self._registry.get_key("learning")))

    def write_learning_state(self, state: LearningState) -> None:
        with self._registry.sync_client() as client:
            client.set(self._registry.get_key("learning"), state.model_dump_json())

    def unlist_version(self, version: str, expected_rollout: Rollout) -> bool:
        """Mark `version` for deletion, unless the stored rollout is not `expected_rollout`."""
        keys = self._key, self._registry.get_key("versions"), self._registry.get_key("pending")
        with self._registry.sync_client() as client:
            stored_json = client.get(self._key)
            return self._parse_rollout(stored_json) == expected_rollout and bool(
                client.eval(_UNLIST_VERSION_SCRIPT, 3, *keys, stored_json, version)
            )

    def _parse_rollout(self, text: bytes | None) -> Rollout | None:
        try:
            return None if text is None else Rollout.model_validate_json(text)
        except pydantic.ValidationError:
            message = f"the Redis key {self._key} is corrupt; delete it to reset the rollout"
            raise UnavailableError(message) from None


class MirroredRolloutStore:
    """Redis is authoritative. A local backup covers startup during an outage, and data loss."""

    def __init__(
        self, primary: RedisRolloutStore, backup: LocalRolloutStore, local_bundles: BundleRepository
    ) -> None:
        self._primary = primary
        self._backup = backup
        self._local_bundles = local_bundles
        self._last_mirrored: Rollout | None = None

    def read_rollout(self) -> Rollout | None:
        try:
            stored = self._primary.read_rollout()
        except RedisDownError:
            if self._last_mirrored is not None:
                raise
            return self._read_fallback_rollout()
        if stored is not None and stored != self._last_mirrored:
            self._last_mirrored = self._backup.update_rollout(lambda _: stored)
        return stored

    def update_rollout(self, update: RolloutUpdate) -> Rollout:
        updated = self._primary.update_rollout(
            lambda stored: update(stored or self._backup.read_rollout())
        )
        self._last_mirrored = self._backup.update_rollout(lambda _: updated)
        return updated

    def read_learning_state(self) -> LearningState:
        states = self._primary.read_learning_state(), self._backup.read_learning_state()
        return max(states, key=lambda state: state.revision)

    def write_learning_state(self, state: LearningState) -> None:
        self._primary.write_learning_state(state)
        self._backup.write_learning_state(state)

    def _read_fallback_rollout(self) -> Rollout:
        """The backup may be stale, so it gets revision 0, which any other revision supersedes."""
        newest = self._local_bundles.list_versions()[-1]
        default = Rollout(revision=0, live=newest, newest=newest, chosen=False)
        fallback = self._backup.update_rollout(lambda stored: stored or default)
        return fallback.model_copy(update={"revision": 0})
