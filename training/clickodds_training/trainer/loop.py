"""The training loop of every model, with early stopping, weight averaging and checkpoints."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from clickodds_training.data.batches import Subset
from clickodds_training.data.training_data import TrainingData
from clickodds_training.models.registry import SHALLOW_MODELS
from clickodds_training.models.state import ModelState
from clickodds_training.progress import ProgressCallback
from clickodds_training.trainer.context import TrainerContext
from clickodds_training.trainer.objective import compute_validation_loss
from clickodds_training.trainer.schedule import EpochSchedule
from clickodds_training.trainer.steps import create_train_step
from clickodds_training.trainer.thread_count import limit_thread_count

MAX_EARLY_STOPPING_ROWS = 1 << 18
# Early stopping counts a smaller relative decrease of the validation loss as no improvement.
MIN_RELATIVE_IMPROVEMENT = 5e-5
# Polynomial-decay averaging weights interval t by t to this power, so the first intervals have
# little weight at any length of fit.
AVERAGING_EXPONENT = 3
# With fewer validation rows of a class, an untrained model often has the lowest loss by chance.
MIN_RELIABLE_CLASS_ROWS = 30
# A loss above this multiple of the initial loss means that the fit has diverged.
MAX_LOSS_RATIO = 1.25


class ValidationRecord(NamedTuple):
    """One point of a learning curve."""

    epoch: float
    train_loss: float
    """The mean over the preceding validation interval. NaN at epoch 0."""
    validation_loss: float


@dataclass(frozen=True)
class FitResult:
    state: ModelState
    """The parameters at `best_record`, on the CPU."""
    learning_curve: list[ValidationRecord]
    best_record: ValidationRecord

    @property
    def validation_loss(self) -> float:
        return self.best_record.validation_loss

    @property
    def trained_epochs(self) -> float:
        return self.learning_curve[-1].epoch


def fit_model(
    initial_state: ModelState,
    data: TrainingData,
    context: TrainerContext,
    epochs: float | None = None,
) -> FitResult:
    """Train a copy of `initial_state`, resuming from a checkpoint if there is one.

    Args:
        epochs: If set, train exactly this long, with no validation and no early stopping.
    """
    trainer = Trainer(initial_state, data, context, epochs)
    checkpoint, progress = context.checkpoints.create_checkpoint(), context.progress
    model_name = initial_state.hyperparameters.model
    if saved_state := context.distributed.broadcast_object(checkpoint.load()):
        trainer.load_state_dict(saved_state)
        progress.print_message(f"Resuming {model_name} from epoch {trainer.epoch:.3g}")
    total_rows = round((epochs or initial_state.hyperparameters.epochs) * len(data.train))
    with (
        limit_thread_count(trainer.train_step.thread_count),
        progress.show_bar(model_name, total_rows) as advance,
    ):
        if not saved_state:
            trainer.record_validation(math.nan)
        advance(round(trainer.epoch * len(data.train)), "")
        while not trainer.is_finished:
            trainer.record_validation(trainer.train_interval(advance))
            checkpoint.save_if_due(trainer.state_dict, trainer.is_finished)
    state = trainer.best_state.copy("cpu") if context.device != "cpu" else trainer.best_state
    return FitResult(state, trainer.learning_curve, trainer.best_record)


class Trainer:
    """The state of one fit, which advances by one validation interval at a time."""

    def __init__(
        self,
        initial_state: ModelState,
        data: TrainingData,
        context: TrainerContext,
        epochs: float | None,
    ) -> None:
        config = initial_state.hyperparameters
        self._data, self._context, self._config = data, context, config
        self._is_shallow = config.model in SHALLOW_MODELS
        self._early_stopping = epochs is None
        self._state = initial_state.copy("cpu" if self._is_shallow else context.device)
        context.distributed.broadcast_tensors(self._state.get_tensors())
        self._averaged_state = self._state.copy() if config.averaging else self._state
        self.best_state = self._state.copy() if self._early_stopping else self._averaged_state
        self.train_step = create_train_step(self._state, data, context)
        self._schedule = EpochSchedule(len(data.train), context.seed)
        max_epochs = config.epochs if epochs is None else epochs
        self._max_intervals = round(self._schedule.intervals_per_epoch * max_epochs)
        self.learning_curve: list[ValidationRecord] = []
        self._min_best_epoch = self._get_min_best_epoch() if self._early_stopping else 0

    def _get_min_best_epoch(self) -> int:
        """Return 1 if the model starts untrained and the validation loss is mostly noise."""
        is_warm_start = np.any(self._data.previous_id_counts)
        if is_warm_start or (self._config.start == "fm" and not self._is_shallow):
            return 0
        labels = self._data.validation_targets[0]
        return int(min(labels.sum(), (1 - labels).sum()) < MIN_RELIABLE_CLASS_ROWS)

    @property
    def epoch(self) -> float:
        return self.learning_curve[-1].epoch

    @property
    def best_record(self) -> ValidationRecord:
        """The record of `best_state`."""
        if not self._early_stopping:
            return self.learning_curve[-1]
        max_loss = MAX_LOSS_RATIO * self.learning_curve[0].validation_loss
        trained_records = [
            record
            for record in self.learning_curve
            if record.epoch >= self._min_best_epoch and record.validation_loss <= max_loss
        ]
        # `min` never prefers a later NaN loss to the initial loss.
        return min(
            trained_records or self.learning_curve, key=lambda record: record.validation_loss
        )

    @property
    def is_finished(self) -> bool:
        interval_count = len(self.learning_curve) - 1
        if interval_count >= self._max_intervals:
            return True
        if not self._early_stopping:
            return False
        losses = [record.validation_loss for record in self.learning_curve]
        if not math.isfinite(losses[-1]):
            return True
        rounds = self._config.patience
        min_epochs = max(1, self.train_step.min_rows / len(self._data.train))
        if interval_count < rounds or self.epoch < min_epochs:
            return False
        return min(losses[-rounds:]) > min(losses[:-rounds]) * (1 - MIN_RELATIVE_IMPROVEMENT)

    def train_interval(self, advance: ProgressCallback) -> float:
        """Train on the next validation interval, and return its mean training loss."""
        interval = len(self.learning_curve) - 1
        # Every process trains a shallow model on all rows, so they must draw the same numbers.
        rank = 0 if self._is_shallow else self._context.distributed.rank
        rng = np.random.default_rng([self._context.seed, interval, rank, 1])
        torch.manual_seed(int(rng.integers(1 << 62)))
        status = f"epoch {interval // self._schedule.intervals_per_epoch + 1}"
        if self._early_stopping:
            status += f", best validation loss {self.best_record.validation_loss:.5f}"
        self._state.model.train()
        row_indices = self._schedule.get_row_indices(interval)
        batch_size, total_loss = self.train_step.batch_size, 0.0
        for start in range(0, len(row_indices), batch_size):
            batch_indices = row_indices[start : start + batch_size]
            total_loss += self.train_step.train_batch(batch_indices, rng)
            advance(len(batch_indices), status)
        if self._averaged_state is not self._state:
            weight = (AVERAGING_EXPONENT + 1) / (AVERAGING_EXPONENT + 1 + interval)
            averages = self._averaged_state.get_tensors()
            for average, current in zip(averages, self._state.get_tensors(), strict=True):
                average.lerp_(current, weight)
        self._average_calendar_embeddings()
        return total_loss / len(row_indices)

    def _average_calendar_embeddings(self) -> None:
        """Give an unseen weekday or hour the mean embedding of the seen ones."""
        table = self._averaged_state.embedding_table
        for field in self._data.partial_calendar_fields:
            frequencies = torch.from_numpy(field.frequencies).to(table.device)
            table[field.oov_id] = frequencies @ table[torch.from_numpy(field.value_ids)]

    def record_validation(self, train_loss: float) -> None:
        """Extend the learning curve, and update `best_state` if the validation loss improved."""
        loss = math.nan
        if self._early_stopping:
            rows = Subset(self._data.validation, MAX_EARLY_STOPPING_ROWS)
            loss = compute_validation_loss(
                self._data, self._averaged_state.predict_target_logits(rows)
            )
            loss = self._context.distributed.broadcast_object(loss)
        epoch = len(self.learning_curve) / self._schedule.intervals_per_epoch
        self.learning_curve.append(ValidationRecord(epoch, train_loss, loss))
        if self._early_stopping and self.best_record is self.learning_curve[-1]:
            averages = self._averaged_state.get_tensors()
            for best, average in zip(self.best_state.get_tensors(), averages, strict=True):
                best.copy_(average)

    def state_dict(self) -> dict[str, Any]:
        return {
            "learning_curve": [tuple(record) for record in self.learning_curve],
            "tensors": self._get_checkpoint_tensors(),
            "optimizer": None if self.is_finished else self.train_step.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learning_curve = [ValidationRecord(*record) for record in state["learning_curve"]]
        for tensor, saved in zip(self._get_checkpoint_tensors(), state["tensors"], strict=True):
            tensor.copy_(saved)
        if not self.is_finished:
            self.train_step.load_state_dict(state["optimizer"])

    def _get_checkpoint_tensors(self) -> list[torch.Tensor]:
        states = [self.best_state]
        if not self.is_finished:
            states += [self._averaged_state, self._state]
        return [tensor for state in states for tensor in state.get_tensors()]
