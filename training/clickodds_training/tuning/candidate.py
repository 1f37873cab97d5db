"""A tuned model that may become an ensemble member, and its refit."""

from dataclasses import dataclass, replace

from clickodds_training.data.training_data import TrainingData
from clickodds_training.models.state import ModelState
from clickodds_training.trainer.context import TrainerContext
from clickodds_training.trainer.initialization import initialize_model
from clickodds_training.trainer.loop import FitResult, fit_model

# Above this, retraining costs too much, and a refit only fine-tunes on the validation rows.
MAX_REFIT_ROWS = 1_000_000
FINE_TUNING_RATE_FACTOR = 0.25


@dataclass(frozen=True)
class Candidate:
    """A fit, with the seed and the initialization that are needed to repeat it on more rows."""

    fit_result: FitResult
    seed: int
    fm: "Candidate | None" = None
    """The FM that initialized it."""
    warm_start_state: ModelState | None = None

    def refit(self, data: TrainingData, context: TrainerContext) -> ModelState:
        """Train on the training and validation rows, for the best epoch count of the fit."""
        context, state = replace(context, seed=self.seed), self.fit_result.state
        hyperparameters = state.hyperparameters
        if state.model.uses_counts:
            data = data.without_history().with_counts(refit=True)
        if len(data.train) > MAX_REFIT_ROWS:
            slowed = hyperparameters.scale_learning_rates(FINE_TUNING_RATE_FACTOR)
            validation_data = replace(data, train=data.validation)
            result = fit_model(state.with_hyperparameters(slowed), validation_data, context, 1)
            return result.state.with_hyperparameters(hyperparameters)
        all_data = data.with_validation_rows()
        if self.warm_start_state:
            initial_state = self.warm_start_state.with_hyperparameters(hyperparameters)
        else:
            fm_state = self.fm.refit(data, context) if self.fm else None
            initial_state = initialize_model(hyperparameters, all_data, context, fm_state)
        return fit_model(initial_state, all_data, context, self.fit_result.best_record.epoch).state
