"""Initializing a model before supervised training."""

import numpy as np
import torch
from scipy.special import logit

from clickodds.inference.onnx_session import COUNTS_INPUT, DENSE_INPUT, EMBEDDINGS_INPUT
from clickodds_training.config.hyperparameters import ArchitectureConfig, Hyperparameters
from clickodds_training.data.batches import EmbeddingLookup
from clickodds_training.data.training_data import TrainingData
from clickodds_training.models.registry import SHALLOW_MODELS
from clickodds_training.models.state import ModelState
from clickodds_training.models.statistics import StatisticsNetwork
from clickodds_training.optim.lookup import gather_embeddings
from clickodds_training.pretraining.registry import get_pretrainer
from clickodds_training.trainer.context import TrainerContext

SAMPLE_ROWS = 16384


def needs_fm(config: ArchitectureConfig) -> bool:
    """Return whether the model is initialized from a trained FM."""
    return config.start != "random" and config.model not in SHALLOW_MODELS


def initialize_model(
    hyperparameters: Hyperparameters,
    data: TrainingData,
    context: TrainerContext,
    fm_state: ModelState | None = None,
) -> ModelState:
    """Initialize randomly, copy from `fm_state` what `start` selects, and then pre-train."""
    torch.manual_seed(context.seed)
    state = ModelState.create_random(
        hyperparameters, data.schema, len(data.id_counts), data.target_count
    )
    with torch.no_grad():
        state.model.bias.copy_(torch.from_numpy(logit(data.base_rates[: state.model.target_count])))
        if hyperparameters.model in SHALLOW_MODELS:
            state.embedding_table[:, 0] = 0
            return state
        if isinstance(state.model, StatisticsNetwork) and data.prior_counts is not None:
            inputs = state.build_inputs(
                data.train.take(np.arange(min(SAMPLE_ROWS, len(data.train))))
            )
            state.model.fit_encoders(
                data.prior_counts, inputs[COUNTS_INPUT], inputs.get(DENSE_INPUT)
            )
            # In a short log, the count of a weekday mostly encodes the time of day.
            state.model.ignore_counts({field.name for field in data.partial_calendar_fields})
        if fm_state is not None and needs_fm(hyperparameters):
            state.embedding_table[:, : fm_state.model.embedding_dim] = fm_state.embedding_table
        if fm_state is not None and hyperparameters.start == "fm":
            state.model.bias[:1] = fm_state.model.bias
            sample = data.train.take(np.arange(min(SAMPLE_ROWS, len(data.train))))
            initialize_from_fm(state, sample.lookups[EMBEDDINGS_INPUT])
    for name in hyperparameters.pretraining:
        get_pretrainer(name)(state, data, context.seed, context.progress)
    return state


def initialize_from_fm(state: ModelState, sample: EmbeddingLookup) -> None:
    """Make a network whose table holds an FM's embeddings reproduce the FM's logits."""
    table = state.embedding_table
    embeddings = gather_embeddings(table, sample)
    pooled_norms = embeddings[:, :, 1:].square().sum((0, 2))
    item_norms = gather_embeddings(table[:, 1:].square().sum(1, keepdim=True), sample).sum((0, 2))
    # Less than 1 only for multi-valued fields.
    field_ratios = torch.where(item_norms > 0, pooled_norms / item_norms, 1)
    norm_ratios = np.ones(len(table), np.float32)
    norm_ratios[sample.ids] = np.repeat(field_ratios.numpy(), np.diff(sample.slot_offsets))
    state.model.initialize_from_fm(table, embeddings, torch.from_numpy(norm_ratios))
