"""Tuning the hyperparameters of one architecture."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from clickodds_training.config.hyperparameters import Hyperparameters, TrainerConfig
from clickodds_training.data.training_data import TrainingData
from clickodds_training.models.base import SearchGrid
from clickodds_training.models.registry import SHALLOW_MODELS, get_model_class
from clickodds_training.models.state import ModelState
from clickodds_training.trainer.context import TrainerContext
from clickodds_training.trainer.initialization import initialize_model, needs_fm
from clickodds_training.trainer.loop import FitResult, fit_model
from clickodds_training.tuning.candidate import Candidate
from clickodds_training.tuning.search import run_coordinate_search

# The search runs on a sample that has, within these bounds, the target number of clicks.
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, TARGET_SAMPLE_CLICKS = 200_000, 2_000_000, 4_000
# Bounds on the rows and epochs that all trials of a network process together at effort 1.
MIN_BUDGET_ROWS, MAX_BUDGET_ROWS, MAX_BUDGET_EPOCHS = 1_500_000, 20_000_000, 25
# The approximate throughput of an FM relative to a network.
SHALLOW_SPEEDUP = 12
# Large steps would destroy the FM's logits in a network that is initialized to reproduce them.
FINE_TUNING_PRESET = {"learning_rate": 5e-5, "table_rate": 0.02, "damping": 1.0}
_SEED_STRIDE = 1_000_003

Overrides = Mapping[str, Any]


def _build_hyperparameters(
    model_name: str, data: TrainingData, overrides: Overrides
) -> Hyperparameters:
    """Apply `overrides` to the model's defaults, which regularize more on fewer rows."""
    model_class, row_count = get_model_class(model_name), len(data.train)
    if data.target_count > 1:
        overrides = {**model_class.multi_target_defaults, **overrides}
    regularization = {
        "l2": float(f"{min(200 / row_count, 0.05):.1g}"),
        "dropout": 0.5 if row_count < 50_000 else 0.2,
    }
    values = {**regularization, **model_class.defaults, **overrides}
    if values.get("pretraining") and values.get("start", "fm") == "fm":
        values["start"] = "fm-table"  # Pre-trained layers cannot also reproduce the FM's logits.
    hyperparameters = Hyperparameters(model=model_name, **values)
    if needs_fm(hyperparameters) and hyperparameters.start == "fm":
        return Hyperparameters(model=model_name, **{**FINE_TUNING_PRESET, **values})
    return hyperparameters


class Tuner:
    def __init__(
        self, data: TrainingData, context: TrainerContext, overrides: Overrides, effort: float
    ) -> None:
        """`overrides` are excluded from the search, and `effort` scales its budget."""
        self.data, self.context = data, context
        self._overrides, self._effort = overrides, effort
        sample_rows = max(MIN_SAMPLE_ROWS, round(TARGET_SAMPLE_CLICKS / data.click_rate))
        self._sample = data.subsample(min(sample_rows, MAX_SAMPLE_ROWS))
        self._fm_by_factors: dict[int | None, tuple[Candidate, FitResult]] = {}

    def scale_effort(self, factor: float) -> "Tuner":
        return Tuner(self.data, self.context, self._overrides, factor * self._effort)

    def for_statistics(self, is_named_model: bool) -> "Tuner":
        """Return a tuner on the rows with counts. Most overrides apply only to the named model."""
        overrides = {
            key: value
            for key, value in self._overrides.items()
            if is_named_model or key in TrainerConfig.model_fields
        }
        return Tuner(
            self.data.without_history().with_counts(), self.context, overrides, self._effort
        )

    def tune_model(self, model_name: str, *variants: Overrides) -> Candidate:
        """Search from the best of `variants`, which default to those of the model class."""
        model_class, fixed = get_model_class(model_name), self._overrides
        if model_name == "fm":
            return self._tune_fm(None)[0]
        starting_points = [
            _build_hyperparameters(model_name, self.data, {**variant, **fixed})
            for variant in variants or [{}, *model_class.variants]
        ]
        if not any(map(needs_fm, starting_points)):
            return self._tune_candidate(starting_points, fixed)[0]
        fm, fm_sample_fit = self._tune_fm(model_class.defaults.get("factors"))
        fm_keys = set(get_model_class("fm").search_grid)
        fm_values = fm.fit_result.state.hyperparameters.model_dump(include=fm_keys)
        starting_points = [point.with_overrides(**fm_values) for point in starting_points]
        return self._tune_candidate(starting_points, {**fixed, **fm_values}, fm, fm_sample_fit)[0]

    def retrain_with_new_seed(self, candidate: Candidate, seed_index: int) -> Candidate:
        context = replace(self.context, seed=candidate.seed + seed_index * _SEED_STRIDE)
        hyperparameters, fm = candidate.fit_result.state.hyperparameters, candidate.fm
        fm_state = fm.fit_result.state if fm else None
        initial_state = initialize_model(hyperparameters, self.data, context, fm_state)
        return Candidate(fit_model(initial_state, self.data, context), context.seed, fm)

    def tune_warm_start(self, state: ModelState) -> Candidate:
        """Continue training `state`, and search only the embedding learning rate."""
        hyperparameters = state.hyperparameters.with_overrides(**self._overrides)
        key = "fm_rate" if hyperparameters.model in SHALLOW_MODELS else "table_rate"
        rates = [getattr(hyperparameters, key) * factor for factor in (1 / 16, 1 / 4, 1, 4, 16)]
        grid = {} if key in self._overrides else {key: rates}
        result, _ = self._search_and_fit(
            [hyperparameters], grid, lambda trial, _: state.with_hyperparameters(trial)
        )
        return Candidate(result, self.context.seed, warm_start_state=state)

    def _tune_fm(self, factors: int | None) -> tuple[Candidate, FitResult]:
        if factors not in self._fm_by_factors:
            fixed = {**({"factors": factors} if factors else {}), **self._overrides}
            hyperparameters = _build_hyperparameters("fm", self.data, fixed)
            self._fm_by_factors[factors] = self._tune_candidate([hyperparameters], fixed)
        return self._fm_by_factors[factors]

    def _tune_candidate(
        self,
        starting_points: Sequence[Hyperparameters],
        fixed: Overrides,
        fm: Candidate | None = None,
        fm_sample_fit: FitResult | None = None,
    ) -> tuple[Candidate, FitResult]:
        """Return the tuned candidate, and its fit on the search sample."""

        def initialize_trial(trial: Hyperparameters, data: TrainingData) -> ModelState:
            fm_fit = fm and (fm.fit_result if data is self.data else fm_sample_fit)
            return initialize_model(trial, data, self.context, fm_fit.state if fm_fit else None)

        model_class = get_model_class(starting_points[0].model)
        full_grid = dict(model_class.search_grid)
        if self.data.target_count > 1 and self._effort > 1:
            full_grid |= model_class.multi_target_grid
        grid = {key: values for key, values in full_grid.items() if key not in fixed}
        result, sample_fit = self._search_and_fit(starting_points, grid, initialize_trial)
        return Candidate(result, self.context.seed, fm), sample_fit

    def _compute_epoch_budget(self, model_name: str) -> float:
        """Return the search budget in epochs of the sample. It grows with the log."""
        row_budget = min(max(MIN_BUDGET_ROWS, 2 * len(self.data.train)), MAX_BUDGET_ROWS)
        epochs = self._effort * min(row_budget / len(self._sample.train), MAX_BUDGET_EPOCHS)
        return epochs * (SHALLOW_SPEEDUP if model_name in SHALLOW_MODELS else 1)

    def _search_and_fit(
        self,
        starting_points: Sequence[Hyperparameters],
        grid: SearchGrid,
        initialize_trial: Callable[[Hyperparameters, TrainingData], ModelState],
    ) -> tuple[FitResult, FitResult]:
        """Return the fits of the best hyperparameters on all rows, and on the search sample."""
        data, sample, context = self.data, self._sample, self.context
        model_name = starting_points[0].model

        def fit_trial(trial: Hyperparameters, trial_data: TrainingData) -> FitResult:
            return fit_model(initialize_trial(trial, trial_data), trial_data, context)

        if not self._effort or not grid:
            result = fit_trial(starting_points[0], data)
            self._print_result(result, [])
            return result, result

        budget = self._compute_epoch_budget(model_name)
        with context.progress.show_bar(f"{model_name}: search", round(budget * 100)) as advance:

            def run_trial(trial: Hyperparameters) -> FitResult:
                trial_result = fit_trial(trial, sample)
                advance(round(trial_result.trained_epochs * 100), "")
                return trial_result

            sample_fit = run_coordinate_search(
                starting_points, grid, run_trial, sample, context.distributed, budget
            )
        best = sample_fit.state.hyperparameters
        result = sample_fit if sample is data else fit_trial(best, data)
        # A sample favors the most regularized initialization, so the last starting point, which
        # is the least regularized, is also evaluated on all rows.
        if len(data.train) >= 2 * len(sample.train) and best.start != starting_points[-1].start:
            alternative = fit_trial(starting_points[-1], data)
            result = min(result, alternative, key=lambda fit: fit.validation_loss)
        self._print_result(result, list(grid))
        return result, sample_fit

    def _print_result(self, result: FitResult, searched_keys: list[str]) -> None:
        config = result.state.hyperparameters
        keys = searched_keys if config.model in SHALLOW_MODELS else ["start", *searched_keys]
        values = "".join(f", {key} {getattr(config, key)}" for key in keys)
        self.context.progress.print_message(
            f"{config.model}: validation loss {result.validation_loss:.5f} "
            f"at epoch {result.best_record.epoch:.3g}{values}"
        )
