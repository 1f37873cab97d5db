"""Pausing and resuming the publication of delta versions."""

from contextlib import suppress

from clickodds.errors import NotFoundError
from clickodds_service.repository.interfaces import RolloutStore
from clickodds_service.repository.rollout_state import LearningState, Rollout


def set_pause_reason(rollouts: RolloutStore, reason: str | None) -> LearningState:
    """Pause learning, or resume it if `reason` is None. No delta becomes live after a pause."""

    def increment_revision(stored: Rollout | None) -> Rollout:
        if stored is None:
            raise NotFoundError
        return stored.with_changes(chosen=stored.chosen)

    state = rollouts.read_learning_state().with_pause_reason(reason)
    rollouts.write_learning_state(state)
    if reason is not None:
        # A publisher that has already read the state loses its compare-and-set and reads it again.
        with suppress(NotFoundError):
            rollouts.update_rollout(increment_revision)
    return state
