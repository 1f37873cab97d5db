"""Where in the joined stream learning continues after a restart, a rollback or a retrain."""

from datetime import datetime
from typing import Self

import pydantic

from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.versions import get_origin
from clickodds_service.outcomes.reader import parse_cursor
from clickodds_service.outcomes.stores.interface import OutcomeStore

_POSITION_VALUE = "learner-position"


def get_creation_time(manifest: Manifest) -> int:
    """Return epoch milliseconds."""
    return int(1000 * datetime.fromisoformat(manifest.created).timestamp())


def get_training_cutoff(manifest: Manifest) -> int | None:
    """Return the latest time of the training log in epoch milliseconds, if it is plausible."""
    latest_time = manifest.reading.counting.latest_time if manifest.reading.counting else None
    return latest_time if latest_time and latest_time <= get_creation_time(manifest) else None


class StreamPosition(pydantic.BaseModel):
    """A delta version's own cursor is what prevents repetition. This one outlives the versions."""

    origin: str = ""
    cursor: str = ""
    replay_cursor: str = ""
    """The end of the last events that were skipped or rolled back, which are never replayed."""

    @classmethod
    def load(cls, store: OutcomeStore) -> Self:
        return cls.model_validate_json(store.read_value(_POSITION_VALUE) or b"{}")

    def save(self, store: OutcomeStore) -> None:
        store.swap_value(_POSITION_VALUE, None, self.model_dump_json().encode())

    def move_to_version(self, manifest: Manifest, version_cursor: str) -> None:
        """A retrained version replays the events since its training log ended, if that is known."""
        origin = get_origin(manifest.version)
        if origin > self.origin and not version_cursor and get_training_cutoff(manifest):
            self.cursor = self.replay_cursor
        elif parse_cursor(version_cursor)[0] < parse_cursor(self.cursor)[0]:
            self.replay_cursor = self.cursor
        else:
            self.cursor = version_cursor
        self.origin = origin
