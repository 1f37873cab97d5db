"""From a `Dataset` to a `TrainedModel`: tune, fit, ensemble, refit and calibrate, in memory."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.special import expit

from clickodds.arrays import Float64Array
from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.manifest import Calibration, Target
from clickodds.schema.fields import Schema
from clickodds_training.config.settings import Settings
from clickodds_training.data.batches import BatchSource, Subset
from clickodds_training.data.dataset import Dataset
from clickodds_training.data.learned_rows import LEARNED_ROWS_FILE
from clickodds_training.data.training_data import TrainingData, build_training_data
from clickodds_training.evaluation.metrics import compute_metrics
from clickodds_training.evaluation.targets import compute_target_weights
from clickodds_training.models.ensemble import Ensemble
from clickodds_training.models.registry import get_model_class
from clickodds_training.trainer.calibration import (
    MAX_SCALE,
    Calibrations,
    apply_calibrations,
    calibrate_ensemble,
    create_identity_calibrations,
    transfer_calibrations,
)
from clickodds_training.trainer.context import TrainerContext
from clickodds_training.trainer.loop import FitResult
from clickodds_training.trainer.thread_count import limit_thread_count
from clickodds_training.trainer.unseen_row import calibrate_unseen_row
from clickodds_training.trainer.warm_start import remap_embeddings
from clickodds_training.tuning.conservative_update import (
    ConservativeUpdate,
    FittedEnsembles,
    has_few_validation_clicks,
    inherit_calibrations,
)
from clickodds_training.tuning.selection import fit_secondary_weights, select_members
from clickodds_training.tuning.tuner import Tuner

MAX_CALIBRATION_TRANSFER_ROWS = 1 << 17
RowEffects = tuple[Float64Array | float, Float64Array | float]


@dataclass(frozen=True)
class TrainedModel:
    model_name: str
    dataset: Dataset
    data: TrainingData
    seed: int
    fit_results: list[FitResult]
    """One for each ensemble member."""
    holdout_ensemble: Ensemble
    """Trained without the validation rows. All reported metrics are computed from it."""
    holdout_calibrations: Calibrations
    final_ensemble: Ensemble
    """The ensemble to export: the refit of `holdout_ensemble`, or the same object."""
    final_calibrations: Calibrations
    previous: Bundle | None = None
    """The version that a warm start continued from."""

    @cached_property
    def schema(self) -> Schema:
        """The inputs of the ensemble. `compare` shares one dataset among models."""
        schema = self.dataset.schema
        if self.final_ensemble.uses_counts:
            return schema
        return schema.with_dense_numbers(False).with_crosses(())

    @property
    def holdout_calibration(self) -> Calibration:
        """The primary target's."""
        return self.holdout_calibrations[0]

    @cached_property
    def validation_predictions(self) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Labels, probabilities and weights, the last two corrected for negative downsampling."""
        labels, weights = self.data.validation_targets
        corrections = np.where(labels, 1, 1 / self.dataset.negative_rate)
        probabilities = self._validation_probabilities[:, 0]
        return labels.astype(np.float64), probabilities, weights.astype(np.float64) * corrections

    @cached_property
    def metrics(self) -> dict[str, float]:
        if self.previous and not self.dataset.has_new_rows:
            return self.previous.manifest.metrics
        return compute_metrics(*self.validation_predictions, self.data.validation_targets[1])

    @cached_property
    def targets(self) -> tuple[Target, ...]:
        """The manifest entry of each target that the ensemble predicts."""
        dataset, rates = self.dataset, np.array(self.data.traffic_rates)
        rates = rates.cumprod() if dataset.funnel else rates
        return tuple(
            Target(
                label=dataset.labels[index],
                calibration=calibration,
                base_rate=rates[index],
                metrics=self._compute_secondary_metrics(index) if index else self.metrics,
            )
            for index, calibration in enumerate(self.final_calibrations)
        )

    def predict_probabilities(
        self, source: BatchSource, position: RowEffects = (0.0, 1.0)
    ) -> Float64Array:
        """Compute with torch the probabilities that the exported bundle must reproduce.

        Args:
            position: The offsets and factors of the rows' positions. Default: the reference.
        """
        probabilities = self._predict(
            self.final_ensemble, self.final_calibrations, source, position
        )
        return probabilities if probabilities.shape[1] > 1 else probabilities[:, 0]

    @cached_property
    def _validation_probabilities(self) -> Float64Array:
        return self._predict(self.holdout_ensemble, self.holdout_calibrations, self.data.validation)

    def _predict(
        self,
        ensemble: Ensemble,
        calibrations: Calibrations,
        source: BatchSource,
        position: RowEffects = (0.0, 1.0),
    ) -> Float64Array:
        """Return [row_count, target_count] probabilities per impression."""
        logits = apply_calibrations(calibrations, ensemble.predict_target_logits(source))
        probabilities: Float64Array = np.minimum(expit(logits + position[0]) * position[1], 1)
        return probabilities.cumprod(axis=1) if self.dataset.funnel else probabilities

    def _compute_secondary_metrics(self, index: int) -> dict[str, float]:
        dataset, rows = self.dataset, slice(len(self.data.validation))
        if self.previous and not dataset.has_new_rows:
            return self.previous.manifest.targets[index].metrics
        assert dataset.validation.target_labels is not None
        labels, log_weights = dataset.validation.target_labels[rows], dataset.validation.weights
        log_weights = np.ones(len(labels), np.float32) if log_weights is None else log_weights[rows]
        weights = np.where(labels[:, 0] == 0, log_weights / dataset.negative_rate, log_weights)
        weights = compute_target_weights(labels, weights, dataset.funnel)[:, index]
        if (corrections := dataset.validation.corrections) is not None:
            weights *= corrections[rows, 0 if dataset.funnel else index : index + 1].prod(axis=1)
        if not (mask := weights > 0).any():
            return {}
        probabilities = self._validation_probabilities[mask, index]
        return compute_metrics(labels[mask, index], probabilities, weights[mask], log_weights[mask])


@torch.random.fork_rng(devices=[])
@limit_thread_count()
def train_model(
    dataset: Dataset,
    settings: Settings,
    context: TrainerContext | None = None,
    previous: Bundle | None = None,
) -> TrainedModel:
    """Train the model that `settings` names, or warm-start from `previous`."""
    context = context or TrainerContext.from_settings(settings)
    data = build_training_data(
        dataset, _get_history_length(settings, previous), previous.manifest if previous else None
    )
    initial, data = remap_embeddings(previous, dataset, data) if previous else (None, data)
    if previous and initial and (has_few_validation_clicks(data) or not dataset.has_new_rows):
        calibrations = inherit_calibrations(previous.manifest, dataset.negative_rate)
        update = ConservativeUpdate(initial, calibrations, data, context)
        fitted = update.fit_ensembles(settings) if dataset.has_new_rows else update.keep_parent()
    else:
        fitted = _fit_ensembles(dataset, data, settings, context, initial, previous)
    model_name = previous.manifest.model if previous else settings.model
    return TrainedModel(model_name, dataset, data, context.seed, *fitted, previous)


def _fit_ensembles(
    dataset: Dataset,
    data: TrainingData,
    settings: Settings,
    context: TrainerContext,
    initial: Ensemble | None,
    previous: Bundle | None,
) -> FittedEnsembles:
    tuner = Tuner(data, context, settings.get_hyperparameter_overrides(), settings.effort)
    if initial:
        statistics_tuner = tuner.for_statistics(is_named_model=len(initial.members) == 1)
        candidates = [
            (statistics_tuner if member.model.uses_counts else tuner).tune_warm_start(member)
            for member in initial.members
        ]
        member_weights = initial.member_weights
    else:
        candidates, member_weights = select_members(tuner, settings)
    fit_results = [candidate.fit_result for candidate in candidates]
    states = [result.state for result in fit_results]
    secondary_weights = (
        initial.secondary_weights
        if initial
        else context.distributed.broadcast_object(fit_secondary_weights(states, data))
    )
    final = holdout = Ensemble(states, member_weights, secondary_weights)
    if settings.refit:
        final = replace(holdout, members=[each.refit(data, context) for each in candidates])

    final_calibrations = calibrations = create_identity_calibrations(
        holdout.target_count, dataset.negative_rate
    )
    if settings.calibrate:
        max_scale = MAX_SCALE
        if previous and LEARNED_ROWS_FILE not in previous.manifest.files:
            # It may have been trained on the validation rows, which would inflate the scale.
            max_scale = max(previous.manifest.calibration.scale, 1)
        final_calibrations = calibrations = calibrate_ensemble(
            holdout, data, dataset.negative_rate, dataset.split_by_time, max_scale
        )
    if settings.calibrate and settings.refit:
        # Rows that both ensembles were trained on compare them without bias, but after a time
        # split only the validation rows have the current click rate.
        sources = [
            each.validation
            if dataset.split_by_time
            else Subset(each.train, MAX_CALIBRATION_TRANSFER_ROWS)
            for each in (data.with_counts(), data.with_counts(refit=True))
        ]
        final_calibrations = transfer_calibrations(calibrations, holdout, final, *sources)
    if settings.calibrate:
        calibrate_unseen_row(final, final_calibrations, data, dataset.field_statistics)
    return FittedEnsembles(fit_results, holdout, calibrations, final, final_calibrations)


def _get_history_length(settings: Settings, previous: Bundle | None) -> int:
    if previous:
        return previous.manifest.history_length
    uses_history = settings.model != "auto" and get_model_class(settings.model).uses_history
    return settings.history_length if uses_history else 0
