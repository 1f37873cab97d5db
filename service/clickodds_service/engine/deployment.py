"""The loaded models of one rollout."""

from collections.abc import Iterator
from dataclasses import dataclass

from clickodds_service.engine.canary import CanaryRouter
from clickodds_service.engine.loaded_model import LoadedModel
from clickodds_service.engine.request import InferenceRequest
from clickodds_service.repository.rollout_state import Rollout


@dataclass(frozen=True)
class Deployment:
    """An immutable snapshot that is replaced atomically, so no request sees a partial rollout."""

    rollout: Rollout
    live: LoadedModel
    canary: CanaryRouter | None
    shadow: LoadedModel | None

    def iter_roles(self) -> Iterator[tuple[str, LoadedModel]]:
        yield "live", self.live
        if self.canary:
            yield "canary", self.canary.model
        if self.shadow:
            yield "shadow", self.shadow

    def resolve_model(self, request: InferenceRequest) -> LoadedModel:
        canary = self.canary
        if (
            canary
            and all(label in canary.model.labels for label in request.required_labels)
            and canary.selects_request(request.rows)
        ):
            return canary.model
        return self.live
