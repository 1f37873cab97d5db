"""Training throughput of each model type and of pre-training, for one epoch of synthetic data.

python -m benchmarks.models
"""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import measure_median_seconds
from clickodds_training.config.hyperparameters import Hyperparameters
from clickodds_training.config.settings import Settings
from clickodds_training.data.synthetic import SyntheticDataGenerator
from clickodds_training.data.training_data import build_training_data
from clickodds_training.history.synthetic import generate_interactions
from clickodds_training.models.registry import get_model_class
from clickodds_training.preprocessing.prepare import prepare_dataset
from clickodds_training.pretraining.registry import get_pretrainer
from clickodds_training.trainer.context import TrainerContext
from clickodds_training.trainer.initialization import initialize_model
from clickodds_training.trainer.loop import fit_model

ROW_COUNTS = (20_000, 1_000_000)
PAPER_SNN_HIDDEN_SIZES = (200, 300, 100)
REPEATS = 3
CONTEXT = TrainerContext()


def build_initial_state(training_data, model, **overrides):
    hyperparameters = {
        **get_model_class(model).defaults,
        "start": "random",
        "pretraining": (),
        **overrides,
    }
    return initialize_model(Hyperparameters(model=model, **hyperparameters), training_data, CONTEXT)


def build_ctr_jobs(row_count):
    settings = Settings(min_count=1, cache=False)
    frame, _ = SyntheticDataGenerator(value_count=1_500_000).generate_frame(row_count)
    training_data = build_training_data(prepare_dataset(frame, settings))
    initial_states = {
        "FM": build_initial_state(training_data, "fm"),
        "FNN": build_initial_state(training_data, "fnn"),
        "SNN": build_initial_state(training_data, "snn-rbm"),
        "SNN, 200-300-100": build_initial_state(
            training_data, "snn-rbm", hidden=PAPER_SNN_HIDDEN_SIZES
        ),
    }
    jobs = {
        name: partial(fit_model, initial_state, training_data, CONTEXT, epochs=1)
        for name, initial_state in initial_states.items()
    }
    for method in ("rbm", "dae"):
        pretraining_state = initial_states["SNN, 200-300-100"].copy()
        jobs[f"SNN pre-training, {method}"] = partial(
            get_pretrainer(method), pretraining_state, training_data, CONTEXT.seed, CONTEXT.progress
        )
    return len(training_data.train), jobs


def build_history_jobs(row_count):
    events, catalog = generate_interactions(
        row_count, user_count=row_count // 100, item_count=row_count // 20
    )
    with tempfile.TemporaryDirectory() as directory:
        catalog.write_csv(items := Path(directory, "items.csv"))
        roles = {"label": "like", "user": "user", "item": "item", "feedback": "like,hide"}
        settings = Settings.load(**roles, items=items, cache=False)
        dataset = prepare_dataset(events, settings)
    training_data = build_training_data(dataset, settings.history_length)
    initial_state = build_initial_state(training_data, "attention")
    job = partial(fit_model, initial_state, training_data, CONTEXT, epochs=1)
    return len(training_data.train), {"attention": job}


def main():
    for size in ROW_COUNTS:
        print(f"\nOne epoch, a log of {size:,} rows")
        for build_jobs in (build_ctr_jobs, build_history_jobs):
            row_count, jobs = build_jobs(size)
            for name, seconds in measure_median_seconds(jobs, REPEATS).items():
                print(f"  {name:<30}{row_count / seconds:>10,.0f} rows/s", flush=True)


if __name__ == "__main__":
    main()
