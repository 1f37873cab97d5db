"""The identity of a training run, which names its checkpoint directory."""

import hashlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickodds.artifacts.bundle import Bundle
from clickodds.history.events import EventReader
from clickodds_training.config.settings import Settings
from clickodds_training.data.dataset import Dataset
from clickodds_training.data.history_events import read_event_batches

_IGNORED_SETTINGS = {"quiet", "report", "checkpoint_seconds", "warm_start"}


def compute_run_fingerprint(dataset: Dataset, settings: Settings, previous: Bundle | None) -> str:
    """Runs with equal fingerprints fit the same models, so they can share checkpoints."""
    inputs = (
        version("clickodds"),
        settings.model_dump_json(exclude=_IGNORED_SETTINGS),
        list(settings.get_hyperparameter_overrides()),
        previous and previous.manifest.version,
        dataset.schema.model_dump_json(),
    )
    digest = hashlib.sha256(" ".join(map(str, inputs)).encode())
    for array in _iterate_training_arrays(dataset):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def _iterate_training_arrays(dataset: Dataset) -> Iterator[NDArray[Any]]:
    yield dataset.vocabulary.entries
    yield from _iterate_arrays(dataset)
    if dataset.log:
        # Histories depend on times and feedback, which the encoded rows do not contain.
        reader = EventReader(dataset.schema, dataset.lookup_tables)
        for _, events in read_event_batches(dataset.log, reader):
            yield from _iterate_arrays(events)


def _iterate_arrays(value: object) -> Iterator[NDArray[Any]]:
    """Yield every array in nested dataclasses."""
    if isinstance(value, np.ndarray):
        yield value
    elif is_dataclass(value):
        for field in fields(value):
            yield from _iterate_arrays(getattr(value, field.name))
