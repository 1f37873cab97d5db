"""The warm start for a log whose validation split has too few clicks to select a model on.

Early stopping, a search and a new calibration would all fit noise. Instead, the dense parameters
and the calibration stay the parent's, and the embeddings take small steps, if
cross-validation on the training rows finds that this improves on the parent.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit

from clickodds.arrays import Float32Array, Float64Array
from clickodds.artifacts.manifest import Calibration, Manifest
from clickodds.features.vocabulary import PADDING_ID
from clickodds_training.config.settings import Settings
from clickodds_training.data.batches import TensorSource, read_targets
from clickodds_training.data.training_data import TrainingData
from clickodds_training.losses import compute_row_log_losses
from clickodds_training.models.ensemble import Ensemble
from clickodds_training.models.registry import SHALLOW_MODELS
from clickodds_training.models.state import ModelState
from clickodds_training.trainer.calibration import (
    Calibrations,
    apply_calibrations,
    compute_mean_probability,
    solve_shift_for_rate,
)
from clickodds_training.trainer.context import TrainerContext
from clickodds_training.trainer.loop import FitResult, ValidationRecord, fit_model
from clickodds_training.trainer.objective import compute_validation_loss


class _Schedule(NamedTuple):
    learning_rate: float
    epochs: int


MIN_VALIDATION_CLICKS = 200
# Each is tried only if the previous one lowered the cross-validated loss further.
SCHEDULES = (
    _Schedule(0.05, 1),
    _Schedule(0.2, 1),
    _Schedule(0.8, 1),
    _Schedule(3.2, 1),
    _Schedule(3.2, 4),
)
# A schedule must lower the cross-validated loss by this many standard errors.
MIN_Z_SCORE = 1.0
# The shift changes only if predicted and observed clicks differ by this many standard errors.
MIN_SHIFT_Z_SCORE = 3.0
_FOLD_COUNT = 2
_FROZEN_ID_COUNT = 1e20


class FittedEnsembles(NamedTuple):
    """The corresponding fields of `TrainedModel`."""

    fit_results: list[FitResult]
    holdout_ensemble: Ensemble
    holdout_calibrations: Calibrations
    final_ensemble: Ensemble
    final_calibrations: Calibrations


def has_few_validation_clicks(data: TrainingData) -> bool:
    labels = data.validation_targets[0]
    return bool(min(labels.sum(), (1 - labels).sum()) < MIN_VALIDATION_CLICKS)


@dataclass(frozen=True)
class _MemberUpdate:
    state: ModelState
    """The parent's parameters."""
    bias_offset: Float32Array
    """Calibrates the member during training, so that its embeddings do not absorb the shift."""
    context: TrainerContext

    @property
    def rate_key(self) -> str:
        return "fm_rate" if self.state.hyperparameters.model in SHALLOW_MODELS else "table_rate"

    def fit_embeddings(self, data: TrainingData, schedule: _Schedule | None) -> ModelState:
        if schedule is None:
            return self.state
        hyperparameters = self.state.hyperparameters.with_overrides(
            learning_rate=0.0,
            damping=1.0,
            prior=0.0,
            averaging=True,
            **{self.rate_key: schedule.learning_rate},
        )
        initial_state = self.state.copy().with_hyperparameters(hyperparameters)
        with torch.no_grad():
            initial_state.model.bias.add_(torch.from_numpy(self.bias_offset))
        # This squares `accumulator_scale`, so a step is inversely proportional to the evidence
        # for an embedding, as in a Bayesian update. The padding id's accumulator is the bias's.
        counts = np.asarray(data.previous_id_counts * (1 + data.accumulator_scale), np.float32)
        counts[PADDING_ID] = _FROZEN_ID_COUNT
        data = replace(data, previous_id_counts=counts)
        result = fit_model(initial_state, data, self.context, schedule.epochs)
        return replace(self.state, embedding_table=result.state.embedding_table)

    def select_schedule(self, data: TrainingData) -> _Schedule | None:
        """Return the schedule with the best lower confidence bound, or None to keep the parent."""
        labels, weights = read_targets(data.train)
        targets = slice(len(self.bias_offset))
        labels, weights = labels[:, targets], (weights / data.loss_divisors)[:, targets]
        parent_logits = self.state.predict_target_logits(data.train) + self.bias_offset
        parent_losses = compute_row_log_losses(labels, parent_logits)
        best, best_bound, previous_gain = None, 0.0, 0.0
        for schedule in SCHEDULES:
            logits = self._predict_out_of_fold(data, schedule)
            gains = (weights * (parent_losses - compute_row_log_losses(labels, logits))).sum(axis=1)
            gain, standard_error = self.context.distributed.broadcast_object(
                (float(gains.mean()), float(gains.std()) / math.sqrt(len(gains)))
            )
            if not gain > previous_gain:
                break
            if (bound := gain - MIN_Z_SCORE * standard_error) > best_bound:
                best, best_bound = schedule, bound
            previous_gain = gain
        return best

    def _predict_out_of_fold(self, data: TrainingData, schedule: _Schedule) -> Float32Array:
        logits = np.empty((len(data.train), len(self.bias_offset)), np.float32)
        for fold in range(_FOLD_COUNT):
            is_held_out = np.arange(len(logits)) % _FOLD_COUNT == fold
            train, held_out = (
                TensorSource(data.train, np.flatnonzero(mask), {})
                for mask in (~is_held_out, is_held_out)
            )
            state = self.fit_embeddings(replace(data, train=train), schedule)
            logits[is_held_out] = state.predict_target_logits(held_out) + self.bias_offset
        return logits


@dataclass(frozen=True)
class ConservativeUpdate:
    parent: Ensemble
    calibrations: Calibrations
    """Makes `parent` predict what the parent version does."""
    data: TrainingData
    context: TrainerContext

    def _get_member_data(self, state: ModelState, refit: bool = False) -> TrainingData:
        data = self.data
        if state.model.uses_counts:
            data = data.without_history().with_counts(refit)
        return data.with_validation_rows() if refit else data

    def _describe_fit(self, initial: ModelState, state: ModelState) -> FitResult:
        data, states = (
            self._get_member_data(state),
            [initial] if state is initial else [initial, state],
        )
        curve = [
            ValidationRecord(
                epoch,
                math.nan,
                compute_validation_loss(data, each.predict_target_logits(data.validation)),
            )
            for epoch, each in enumerate(states)
        ]
        return FitResult(state, curve, curve[-1])

    def keep_parent(self) -> FittedEnsembles:
        fit_results = [self._describe_fit(state, state) for state in self.parent.members]
        parent, calibrations = self.parent, self.calibrations
        return FittedEnsembles(fit_results, parent, calibrations, parent, calibrations)

    def fit_ensembles(self, settings: Settings) -> FittedEnsembles:
        self.context.progress.print_message(
            f"Fewer than {MIN_VALIDATION_CLICKS} validation clicks: the update is conservative."
        )
        fit_results, refitted_states = self._update_members(settings)
        final = holdout = replace(self.parent, members=[result.state for result in fit_results])
        if settings.refit:
            final = replace(self.parent, members=refitted_states)
        calibrations = final_calibrations = self.calibrations
        if settings.calibrate:
            calibrations = self._adjust_calibrations(holdout, refit=False)
            final_calibrations = self._adjust_calibrations(final, settings.refit)
        return FittedEnsembles(fit_results, holdout, calibrations, final, final_calibrations)

    def _update_members(self, settings: Settings) -> tuple[list[FitResult], list[ModelState]]:
        """Return each member's fit on the training rows, and its refit on all rows, if enabled."""
        overrides = settings.get_hyperparameter_overrides()
        source = self.data.with_counts().train
        weights = read_targets(source)[1].T
        weights[~weights.any(axis=1)] = 1  # A target without labels in this log.
        logits = apply_calibrations(self.calibrations, self.parent.predict_target_logits(source), 1)
        predicted_rates = list(map(compute_mean_probability, logits.T, weights))
        fit_results, refitted_states = [], []
        for state in self.parent.members:
            member_logits = state.predict_target_logits(source).T
            shifts = map(solve_shift_for_rate, member_logits, weights, predicted_rates)
            offset = np.fromiter(shifts, np.float32)
            update, data = _MemberUpdate(state, offset, self.context), self._get_member_data(state)
            rate = overrides.get(update.rate_key)
            schedule = _Schedule(rate, 1) if rate else update.select_schedule(data)
            fit_results.append(self._describe_fit(state, update.fit_embeddings(data, schedule)))
            if settings.refit:
                all_data = self._get_member_data(state, refit=True)
                refitted_states.append(update.fit_embeddings(all_data, schedule))
            outcome = "updated" if schedule else "kept, as no update was significantly better"
            message = f"{state.hyperparameters.model}: embeddings {outcome}"
            self.context.progress.print_message(message)
        return fit_results, refitted_states

    def _adjust_calibrations(self, ensemble: Ensemble, refit: bool) -> Calibrations:
        data = self.data.with_counts(refit)
        source = data.with_validation_rows().train if refit else data.train
        labels, weights = read_targets(source)
        logits = apply_calibrations(self.calibrations, ensemble.predict_target_logits(source), 1)
        return tuple(map(_adjust_shift, self.calibrations, logits.T, labels.T, weights.T))


def _adjust_shift(
    calibration: Calibration, logits: Float64Array, labels: Float32Array, weights: Float32Array
) -> Calibration:
    """Correct the part of the error in the mean of calibrated `logits` that is beyond chance."""
    probabilities: Float64Array = expit(logits)
    error = weights @ (labels - probabilities)
    threshold = MIN_SHIFT_Z_SCORE**2 * (weights**2 @ (probabilities * (1 - probabilities)))
    if error**2 <= threshold:
        return calibration
    rate = (weights @ probabilities + error - threshold / error) / weights.sum(dtype=float)
    shift = calibration.shift + solve_shift_for_rate(logits, weights, rate)
    return calibration.model_copy(update={"shift": shift})


def inherit_calibrations(manifest: Manifest, negative_rate: float) -> Calibrations:
    """Return the calibrations that preserve the parent's probabilities after `remap_embeddings`."""
    parent = manifest.calibration
    bias_shift = math.log(parent.negative_rate / negative_rate)
    shift = parent.shift + (1 - parent.scale) * bias_shift
    primary = Calibration(scale=parent.scale, shift=shift, negative_rate=negative_rate)
    return (primary, *(target.calibration for target in manifest.targets[1:]))
