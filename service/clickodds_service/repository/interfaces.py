"""The storage interfaces of one model.

Every method may block, so none is called on the event loop, and may raise UnavailableError.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from clickodds.arrays import IdArray
from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.manifest import Manifest
from clickodds_service.observability.erasure import Erasure
from clickodds_service.redis.model_registry import RedisModelRegistry
from clickodds_service.repository.embedding_store import EmbeddingStore
from clickodds_service.repository.rollout_state import LearningState, Rollout, WorkerStatus

RolloutUpdate = Callable[[Rollout | None], Rollout]
"""Computes the new rollout from the stored one, which is None if there is none."""


class BundleRepository(Protocol):
    """The immutable versions of a model."""

    name: str

    def list_versions(self) -> list[str]:
        """Return the version names, oldest first."""

    def read_manifest(self, version: str) -> Manifest:
        """Raises BundleError if the manifest is corrupt or missing."""

    def fetch_bundle(self, version: str, destination: Path) -> None:
        """Copy a version's own files to an empty directory. Raises BundleError on corruption."""

    def read_file_chunks(self, version: str, file_name: str) -> Iterator[bytes]:
        """Yield one of a version's own files, unverified. Raises BundleError if it is missing."""

    def derive_row_cache(
        self, ancestor: Bundle, bundle: Bundle, row_map: IdArray, changed_ids: Sequence[IdArray]
    ) -> None:
        """Complete a delta version's copy whose table is remote. May modify `row_map`.

        Args:
            changed_ids: The rows changed after `ancestor` or, if it is newer, after the snapshot.
        """

    def report_corruption(self, version: str) -> None:
        """Ask the process that can repair `version` or its chain to do so. Best effort."""

    def open_embedding_store(self, bundle: Bundle) -> EmbeddingStore:
        """`bundle` must be a copy in a `BundleCache`."""

    def replicate_bundles(self, bundles: Collection[Bundle]) -> None:
        """Make `bundles` available to other replicas.

        Called before each rollout update and, with Redis, once per second.
        """


class RolloutStore(Protocol):
    """The desired rollout of a model, shared by all replicas."""

    def read_rollout(self) -> Rollout | None: ...

    def update_rollout(self, update: RolloutUpdate) -> Rollout:
        """Replace the rollout atomically. `update` may be called more than once."""

    def read_learning_state(self) -> LearningState: ...

    def write_learning_state(self, state: LearningState) -> None: ...


class WorkerRegistry(Protocol):
    """The running workers of all replicas, and the rollout that each one serves."""

    def send_heartbeat(self, status: WorkerStatus) -> None:
        """Called on each status change, and at least once per second."""

    def deregister_worker(self, worker_id: str) -> None: ...

    def list_workers(self) -> list[WorkerStatus]: ...


class ErasureJournal(Protocol):
    """The requests to erase a user's data, and how far each worker has applied them."""

    def append_erasure(self, erasure: Erasure) -> int:
        """Return the erasure's sequence number."""

    def read_erasures(self, after_sequence: int) -> list[Erasure]: ...

    def write_cursor(self, worker_id: str, sequence: int) -> None: ...

    def list_finished_workers(self, sequence: int) -> set[str]:
        """Return the ids of the workers whose cursor has reached `sequence`."""


@dataclass(frozen=True)
class ModelStorage:
    bundles: BundleRepository
    rollouts: RolloutStore
    workers: WorkerRegistry
    erasures: ErasureJournal
    writable_directory: Path | None = None
    """The model directory, if versions can be added to it."""
    registry: RedisModelRegistry | None = None

    @property
    def name(self) -> str:
        return self.bundles.name
