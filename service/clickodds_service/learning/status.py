"""The active learner's status, which it stores for every replica to report."""

import time
from collections.abc import Iterator
from typing import Literal, get_args

import pydantic

from clickodds_service.observability.counters import Series, build_series
from clickodds_service.outcomes.stores.interface import LEASE_SECONDS, OutcomeStore

STATUS_VALUE = "learner-status"
LearnerPhase = Literal["learning", "waiting", "paused", "failing", "stopped"]


class LearnerStatus(pydantic.BaseModel):
    state: LearnerPhase = "learning"
    reason: str | None = pydantic.Field(None, description="Why events or a target are not learned.")
    version: str = pydantic.Field("", description="The version that the learner holds.")
    gradient_steps: bool = pydantic.Field(False, description="False without PyTorch.")
    lag_seconds: float = pydantic.Field(0, description="The age of the oldest unlearned event.")
    learned_values: int = pydantic.Field(0, description="Table rows added since training.")
    events: dict[str, int] = dict.fromkeys(("learned", "rejected", "skipped", "invalid", "lost"), 0)
    updates: dict[str, int] = dict.fromkeys(("published", "rejected", "gradient_rejected"), 0)
    heartbeat_time: float = 0


def read_learner_status(store: OutcomeStore) -> LearnerStatus | None:
    """Return None if no learner has run for the model."""
    if not (stored := store.read_value(STATUS_VALUE)):
        return None
    status = LearnerStatus.model_validate_json(stored)
    if time.time() - status.heartbeat_time > 3 * LEASE_SECONDS:
        status.state, status.reason = "stopped", "no learner is running"
    return status


def build_learner_series(model_name: str, status: LearnerStatus) -> Iterator[tuple[Series, float]]:
    for state in get_args(LearnerPhase):
        yield build_series("learner_state", model=model_name, state=state), state == status.state
    yield build_series("learner_lag_seconds", model=model_name), status.lag_seconds
    yield build_series("learner_values", model=model_name), status.learned_values
    for name, counts in (("events", status.events), ("updates", status.updates)):
        for result, count in counts.items():
            yield build_series(f"learner_{name}_total", model=model_name, result=result), count
