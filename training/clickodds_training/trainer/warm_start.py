"""Saving an ensemble's torch parameters in its bundle, and loading them for a warm start."""

import math
from collections import ChainMap
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clickodds.arrays import BoolArray, Float32Array, IdArray
from clickodds.artifacts.bundle import WEIGHTS_FILE, Bundle
from clickodds.artifacts.manifest import EnsembleMember
from clickodds.errors import InputError
from clickodds.features.vocabulary import PADDING_ID, get_first_value_id
from clickodds.inference.onnx_session import EMBEDDINGS_INPUT
from clickodds.learning.delta_writer import LEARNER_FILE
from clickodds_training.config.hyperparameters import ArchitectureConfig, Hyperparameters
from clickodds_training.config.settings import Settings
from clickodds_training.data.batches import iterate_batches
from clickodds_training.data.dataset import Dataset
from clickodds_training.data.training_data import TrainingData
from clickodds_training.io.stored_weights import ID_COUNTS_KEY, load_id_counts
from clickodds_training.models.ensemble import Ensemble
from clickodds_training.models.registry import create_model
from clickodds_training.models.state import ModelState
from clickodds_training.models.statistics import StatisticsNetwork

# Previous id counts are multiplied by this at each warm start, so the model can follow drift.
COUNT_DECAY = 0.7
# A log with fewer clicks decays them proportionally less, so frequent small updates keep the past.
FULL_DECAY_CLICKS = 5000
# The hyperparameters that a trained network cannot change.
_FROZEN_KEYS = tuple(key for key in ArchitectureConfig.model_fields if key != "model")


def describe_members(ensemble: Ensemble) -> tuple[EnsembleMember, ...]:
    """Build the manifest entries that `load_ensemble` reads."""
    return tuple(
        EnsembleMember(
            share=weights[0],
            secondary_weights=weights[1:],
            recipe=member.hyperparameters.model_dump(mode="json"),
        )
        for member, weights in zip(ensemble.members, ensemble.target_weights.tolist(), strict=True)
    )


def save_parameters(ensemble: Ensemble, id_counts: Float32Array, bundle_directory: Path) -> None:
    """Write `WEIGHTS_FILE`. The embedding tables are stored separately."""
    arrays: dict[str, Any] = {ID_COUNTS_KEY: id_counts}
    for index, member in enumerate(ensemble.members):
        for name, tensor in member.model.state_dict().items():
            arrays[f"{index}.{name}"] = tensor.numpy()
    np.savez(bundle_directory / WEIGHTS_FILE, **arrays)


def load_ensemble(bundle: Bundle) -> Ensemble:
    """Load the torch models that `bundle` was exported from."""
    members, entries = [], bundle.manifest.training.members
    learned = {}
    if LEARNER_FILE in bundle.manifest.files:
        with np.load(bundle.path / LEARNER_FILE) as learned_arrays:
            learned = dict(learned_arrays)
    with np.load(bundle.path / WEIGHTS_FILE) as trained:
        arrays = ChainMap(learned, trained)
        for index, entry in enumerate(entries):
            hyperparameters = Hyperparameters(**entry.recipe)
            model = create_model(
                bundle.manifest.inputs, hyperparameters, len(bundle.manifest.labels)
            )
            model.load_state_dict(
                {name: torch.tensor(arrays[f"{index}.{name}"]) for name in model.state_dict()}
            )
            members.append(ModelState(hyperparameters, model, torch.empty(0)))
    ensemble = Ensemble(
        members, [entry.share for entry in entries], [entry.secondary_weights for entry in entries]
    )
    return ensemble.with_table(bundle.load_embedding_table())


def validate_warm_start(previous: Bundle, settings: Settings) -> None:
    """Raise `InputError` if `settings` would change the architecture of `previous`."""
    manifest = previous.manifest
    members = [Hyperparameters(**entry.recipe) for entry in manifest.training.members]
    if manifest.model != StatisticsNetwork.name:  # Architecture settings apply to the named model.
        members = [member for member in members if member.model != StatisticsNetwork.name]
    frozen_values = [(key, getattr(member, key)) for member in members for key in _FROZEN_KEYS]
    for key, value in [("model", manifest.model), *frozen_values]:
        if key in settings.model_fields_set and getattr(settings, key) != value:
            raise InputError(
                f"version {manifest.version} has {key} = {value!r}, which a warm start cannot "
                f"change; remove either {key} or --warm-start"
            )


def remap_embeddings(
    previous: Bundle, dataset: Dataset, data: TrainingData
) -> tuple[Ensemble, TrainingData]:
    """Load the ensemble of `previous`, with its embeddings reordered for the new vocabulary.

    Returns:
        The ensemble, and `data` with `previous_id_counts` set.
    """
    ensemble = load_ensemble(previous)
    previous_ids, is_new = _find_previous_ids(previous, dataset, data)
    click_count = len(data.train) * data.click_rate if dataset.has_new_rows else 0
    decay = COUNT_DECAY ** min(click_count / FULL_DECAY_CLICKS, 1)
    id_counts = np.where(is_new, 0, decay * load_id_counts(previous)[previous_ids])
    # A different negative sampling rate shifts the log-odds of the same traffic.
    bias_shift = math.log(previous.manifest.calibration.negative_rate / dataset.negative_rate)
    members = []
    for member in ensemble.members:
        with torch.no_grad():
            member.model.bias[0] += bias_shift
        members.append(replace(member, embedding_table=member.embedding_table[previous_ids]))
    return replace(ensemble, members=members), replace(data, previous_id_counts=id_counts)


def _find_previous_ids(
    previous: Bundle, dataset: Dataset, data: TrainingData
) -> tuple[IdArray, BoolArray]:
    """For each id, return its id in `previous` (the OOV id if it is new), and whether it is new."""
    reserved_ids = np.arange(get_first_value_id(len(dataset.schema.fields)), dtype=np.int32)
    hashes, not_found = dataset.vocabulary.get_hashes(), np.array([PADDING_ID], np.int32)
    value_ids = previous.load_vocabulary().lookup_ids(hashes[:, None], not_found)[:, 0]
    ids = np.concatenate([reserved_ids, value_ids])
    oov_ids = np.zeros_like(ids)
    for batch in iterate_batches(data.train):
        lookup = batch.lookups[EMBEDDINGS_INPUT]
        oov_ids[lookup.ids] = lookup.oov_ids
    oov_ids[PADDING_ID] = PADDING_ID
    is_new = ids == PADDING_ID
    return np.where(is_new, oov_ids, ids), is_new
