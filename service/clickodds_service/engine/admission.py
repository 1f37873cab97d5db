"""Admission control: a worker at its limits rejects requests immediately and queues none."""

from clickodds.errors import UnavailableError
from clickodds_service.settings import Settings


def create_overload_error() -> UnavailableError:
    return UnavailableError("the service is at its capacity; try again shortly")


class AdmissionController:
    """The remaining capacity for pending requests.

    Callers decrement and increment the counters directly. All run on the event loop, so no lock
    is needed.
    """

    def __init__(self, settings: Settings) -> None:
        self.available_requests = settings.max_pending_requests
        self.available_bytes = max(settings.max_pending_bytes, settings.max_body_bytes)
