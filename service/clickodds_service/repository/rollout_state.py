"""The desired state of a model, which every worker converges on, and each worker's status.

These models are stored as JSON and reject unknown keys, so adding or renaming a field breaks older
replicas during a rolling upgrade.
"""

import time
from typing import Any, Self

import pydantic

from clickodds.artifacts.versions import get_origin, is_delta_version
from clickodds.errors import ConflictError
from clickodds.schema.base import FrozenModel

_MAX_PREVIOUS_VERSIONS = 20


def _get_clock_revision() -> int:
    """Revisions follow the clock, so that a store that lost its state does not reuse one."""
    return time.time_ns() // 1000


class Canary(FrozenModel):
    version: str
    share: float = pydantic.Field(gt=0, le=1)
    """The fraction of requests that are routed to the canary."""
    sticky: str | None = None
    """Requests with the same value in this field are routed to the same version."""


class Rollout(FrozenModel):
    revision: int
    live: str
    earlier: tuple[str, ...] = ()
    """Previously live versions, most recent last. A delta's parent is not added."""
    canary: Canary | None = None
    shadow: str | None = None
    chosen: bool = True
    """False while `live` is only the default: the newest version at startup."""
    newest: str = ""
    """The newest version at the last update. Automatic reload skips it, so a rollback persists."""

    @classmethod
    def create_initial(cls, live: str, *, chosen: bool = True) -> Self:
        return cls(revision=_get_clock_revision(), live=live, newest=live, chosen=chosen)

    @property
    def versions(self) -> set[str]:
        """The live, canary and shadow versions."""
        canary_version = self.canary.version if self.canary else None
        return {version for version in (self.live, canary_version, self.shadow) if version}

    def with_changes(self, **changes: Any) -> Self:
        """Return the next revision, with `changes` applied."""
        revision = max(self.revision + 1, _get_clock_revision())
        return self.model_copy(update={"chosen": True} | changes | {"revision": revision})

    def with_live_version(self, version: str) -> Self:
        earlier = self.earlier if version == self.live else (*self.earlier, self.live)
        return self._promote_version(version, earlier[-_MAX_PREVIOUS_VERSIONS:])

    def with_delta(self, version: str) -> Self:
        """Replace the live version by its child, and change nothing else."""
        return self.with_changes(live=version, chosen=self.chosen)

    def has_only_learned_since(self, previous: Self) -> bool:
        """Whether this rollout differs from `previous` at most by deltas of the live version."""
        return (
            get_origin(self.live) == get_origin(previous.live)
            and self.live >= previous.live
            and (self.earlier, self.canary, self.shadow)
            == (previous.earlier, previous.canary, previous.shadow)
        )

    def with_rollback_to(self, version: str) -> Self:
        """Unlike `with_live_version`, a later rollback does not return to the live version."""
        index = self.earlier.index(version) if version in self.earlier else len(self.earlier)
        return self._promote_version(version, self.earlier[:index])

    def with_rollback(self, available_versions: list[str]) -> Self:
        """Select the previously live version, else a delta's origin, else the next older one."""
        earlier = [
            name for name in self.earlier if name in available_versions and name != self.live
        ]
        if earlier:
            return self._promote_version(earlier[-1], tuple(earlier[:-1]))
        if is_delta_version(self.live) and get_origin(self.live) in available_versions:
            return self._promote_version(get_origin(self.live), ())
        older_versions = [name for name in available_versions if name < self.live]
        if not older_versions:
            raise ConflictError(f"cannot roll back: there is no version before {self.live}")
        return self._promote_version(max(older_versions), ())

    def _promote_version(self, version: str, earlier: tuple[str, ...]) -> Self:
        return self.with_changes(
            live=version,
            earlier=earlier,
            canary=None if self.canary and self.canary.version == version else self.canary,
            shadow=None if self.shadow == version else self.shadow,
        )


class LearningState(FrozenModel):
    """Stored apart from the rollout, which older replicas must still be able to parse."""

    revision: int = 0
    pause_reason: str | None = None
    """Why no delta version may become live, or None if learning is not paused."""

    def with_pause_reason(self, reason: str | None) -> Self:
        revision = max(self.revision + 1, _get_clock_revision())
        return self.model_copy(update={"revision": revision, "pause_reason": reason})


class WorkerStatus(FrozenModel):
    worker: str
    """A random id."""
    replica: str
    """HOSTNAME:PORT."""
    pid: int
    serving: Rollout | None = None
    failed_revision: int | None = None
    """The revision that the worker failed to load, with the message in `error`."""
    error: str | None = None
