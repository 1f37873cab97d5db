"""The transport-independent entry point for inference on one named model."""

import asyncio
from collections.abc import Sequence

from clickodds.errors import ClickoddsError, UnavailableError
from clickodds.inference.batches import ModelOutputs
from clickodds_service.engine.column_union import ColumnUnion
from clickodds_service.engine.deployment import Deployment
from clickodds_service.engine.forward_batching import ForwardQueue
from clickodds_service.engine.loaded_model import LoadedModel
from clickodds_service.engine.request import InferenceRequest
from clickodds_service.observability.prediction_log import PredictionLog
from clickodds_service.outcomes.recorder import OutcomeRecorder

_MAX_SHADOW_TASKS = 4


class InferenceEngine:
    def __init__(self, name: str) -> None:
        self.name = name
        self.deployment: Deployment | None = None
        self.prediction_log: PredictionLog | None = None
        self.outcome_recorder: OutcomeRecorder | None = None
        self._column_union: ColumnUnion | None = None
        self._recording_union: ColumnUnion | None = None
        self._forward_queue = ForwardQueue()
        self._shadow_tasks: set[asyncio.Task[None]] = set()

    @property
    def column_union(self) -> ColumnUnion | None:
        """The columns to decode when several consumers read a request, otherwise None."""
        recorder = self.outcome_recorder
        return self._recording_union if recorder and recorder.is_active else self._column_union

    def get_deployment(self) -> Deployment:
        if self.deployment is None:
            raise UnavailableError(f"model {self.name!r} is not loaded yet")
        return self.deployment

    def set_deployment(self, deployment: Deployment) -> None:
        """Switch traffic to `deployment`. Blocks, so call it off the event loop."""
        models = dict(deployment.iter_roles())
        secondary_encoders = [models.pop("shadow").encoder] if deployment.shadow else []
        if deployment.canary and deployment.canary.sticky_encoder:
            secondary_encoders.append(deployment.canary.sticky_encoder)
        if self.prediction_log is not None:
            secondary_encoders += map(self.prediction_log.get_encoder, models.values())
        encoders = [model.encoder for model in models.values()] + secondary_encoders
        self._column_union = ColumnUnion(encoders) if secondary_encoders else None
        if recorder := self.outcome_recorder:
            # The first encoder sets the column order, so the recorder needs no projection.
            recorded = [recorder.get_format(model).encoder for model in models.values()]
            self._recording_union = ColumnUnion(recorded + encoders)
        self.deployment = deployment

    async def predict(
        self, request: InferenceRequest, model: LoadedModel | None = None
    ) -> tuple[ModelOutputs, LoadedModel]:
        """Score a request with one version, then pass it to the log, the join and the shadow.

        Args:
            model: The version to use. By default the live version or the canary is selected.
        """
        deployment = self.get_deployment()
        if model is None:
            model = deployment.resolve_model(request)
        outputs = await model.predict(request, self._forward_queue)
        if self.prediction_log is not None:
            self.prediction_log.record_predictions(model, request.rows, outputs.tensor)
        if request.has_request_ids and (recorder := self.outcome_recorder):
            recorder.record_rows(model, request.rows, outputs.by_target, request.is_micro_batch)
        if deployment.shadow is not None and deployment.shadow is not model:
            self._schedule_shadow(deployment.shadow, request, outputs, model.labels)
        return outputs, model

    def _schedule_shadow(
        self,
        shadow: LoadedModel,
        request: InferenceRequest,
        outputs: ModelOutputs,
        labels: Sequence[str],
    ) -> None:
        if len(self._shadow_tasks) >= _MAX_SHADOW_TASKS:
            shadow.metrics.shadow_skipped[0] += 1
            return
        # The caller's deadline does not apply to the shadow.
        request = InferenceRequest(request.rows, request.inline_history)
        task = asyncio.create_task(self._compare_with_shadow(shadow, request, outputs, labels))
        self._shadow_tasks.add(task)
        task.add_done_callback(self._shadow_tasks.discard)

    async def _compare_with_shadow(
        self,
        shadow: LoadedModel,
        request: InferenceRequest,
        outputs: ModelOutputs,
        labels: Sequence[str],
    ) -> None:
        await asyncio.sleep(0)  # Send the response first.
        try:
            shadow_outputs = await shadow.predict(request, self._forward_queue)
        except ClickoddsError:
            shadow.metrics.shadow_skipped[0] += 1
            return
        shadow.metrics.record_shadow_gaps(shadow_outputs, outputs, labels)
