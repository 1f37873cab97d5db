"""Coordinate search over a grid of hyperparameter values."""

from bisect import bisect
from collections.abc import Callable, Sequence

import numpy as np

from clickodds.arrays import Float32Array
from clickodds_training.config.hyperparameters import Hyperparameters
from clickodds_training.data.training_data import TrainingData
from clickodds_training.models.base import SearchGrid
from clickodds_training.trainer.distributed import DistributedContext
from clickodds_training.trainer.loop import FitResult
from clickodds_training.trainer.objective import compute_validation_row_losses

# A trial must lower the validation loss by this fraction, to justify a possibly larger model.
MIN_RELATIVE_IMPROVEMENT = 2e-4
# It must also do so by this many standard errors, to limit overfitting to the validation rows.
# The starting points are few and chosen in advance, so they need half as many.
MIN_Z_SCORE = 1.5

RunTrial = Callable[[Hyperparameters], FitResult]


def run_coordinate_search(
    starting_points: Sequence[Hyperparameters],
    grid: SearchGrid,
    run_trial: RunTrial,
    data: TrainingData,
    distributed: DistributedContext,
    epoch_budget: float,
) -> FitResult:
    """From the best starting point, move one hyperparameter at a time while the loss decreases.

    The budget is in epochs, not seconds, so that the result does not depend on machine load.
    """
    search = _SearchState(run_trial, data, distributed, starting_points[0])
    for hyperparameters in starting_points[1:]:
        search.try_improve(hyperparameters, MIN_Z_SCORE / 2)
    previous_best = None
    while search.best is not previous_best:
        previous_best = search.best
        for key, grid_values in grid.items():
            baseline = search.best
            current = getattr(baseline.state.hyperparameters, key)
            grid_index = (
                grid_values.index(current)
                if current in grid_values
                else bisect(grid_values, current)
            )
            for direction in (grid_values[grid_index:], grid_values[:grid_index][::-1]):
                for value in (value for value in direction if value != current):
                    trial = baseline.state.hyperparameters.with_overrides(**{key: value})
                    if search.epochs >= epoch_budget or not search.try_improve(trial, MIN_Z_SCORE):
                        break
                if search.best is not baseline:
                    break
    return search.best


class _SearchState:
    def __init__(
        self,
        run_trial: RunTrial,
        data: TrainingData,
        distributed: DistributedContext,
        starting_point: Hyperparameters,
    ) -> None:
        self._run_trial, self._data, self._distributed = run_trial, data, distributed
        self._evaluated = {starting_point}
        self.best = run_trial(starting_point)
        self._best_row_losses = self._compute_row_losses(self.best)
        self.epochs = self.best.trained_epochs

    def try_improve(self, hyperparameters: Hyperparameters, min_z_score: float) -> bool:
        """Run a trial, and make it `best` if it wins a paired test on the validation rows."""
        if hyperparameters in self._evaluated:
            return False
        self._evaluated.add(hyperparameters)
        result = self._run_trial(hyperparameters)
        self.epochs += result.trained_epochs
        if not result.validation_loss < self.best.validation_loss * (1 - MIN_RELATIVE_IMPROVEMENT):
            return False
        row_losses = self._compute_row_losses(result)
        improvements = self._best_row_losses - row_losses
        standard_error = improvements.std() / np.sqrt(len(improvements))
        is_significant = improvements.mean() > min_z_score * standard_error
        if not self._distributed.broadcast_object(is_significant):
            return False
        self.best, self._best_row_losses = result, row_losses
        return True

    def _compute_row_losses(self, result: FitResult) -> Float32Array:
        logits = result.state.predict_target_logits(self._data.validation)
        return compute_validation_row_losses(self._data, logits)
