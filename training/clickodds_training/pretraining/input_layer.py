"""Pre-training an SNN's input layer on sampled units (Zhang, Du and Wang 2016, figure 2).

A step reads and writes only the embeddings of each field's active ids and a few negative ids.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from clickodds.arrays import Float32Array, IdArray
from clickodds.features.vocabulary import PADDING_ID
from clickodds.inference.onnx_session import EMBEDDINGS_INPUT
from clickodds.kernels.jit import prefetch
from clickodds_training.config.hyperparameters import PretrainingConfig
from clickodds_training.data.batches import Subset, iterate_batches
from clickodds_training.data.training_data import TrainingData
from clickodds_training.models.snn import SNN
from clickodds_training.models.state import ModelState
from clickodds_training.optim.kernels import fastmath_kernel
from clickodds_training.pretraining.negative_sampling import NegativeSampler, SampledUnits
from clickodds_training.progress import ProgressReporter

_ZERO, _ONE = np.float32(0), np.float32(1)


class InputLayerParameters(NamedTuple):
    embedding_table: Float32Array
    hidden_bias: Float32Array
    visible_bias: Float32Array
    """[id_count]. Discarded after pre-training."""


# Takes one SGD step per row, and returns the sum of the squared reconstruction errors.
InputLayerStep = Callable[
    [InputLayerParameters, SampledUnits, PretrainingConfig, np.random.Generator], float
]


@fastmath_kernel
def encode_units(
    layer: InputLayerParameters, ids: IdArray, values: Float32Array, hidden: Float32Array
) -> None:
    """Write the activations of one row's units to `hidden`: equation 10."""
    for dim in range(len(hidden)):
        hidden[dim] = layer.hidden_bias[dim]
    for unit in range(len(ids)):
        embedding, value = layer.embedding_table[ids[unit]], values[unit]
        if value:
            for dim in range(len(hidden)):
                hidden[dim] += value * embedding[dim]
        else:
            prefetch(layer.embedding_table, ids[unit])
    for dim in range(len(hidden)):
        hidden[dim] = _ONE / (_ONE + np.exp(-hidden[dim]))


@fastmath_kernel
def decode_units(
    layer: InputLayerParameters, ids: IdArray, hidden: Float32Array, visible: Float32Array
) -> None:
    """Write the reconstruction of one row's units to `visible`, with tied weights."""
    for unit in range(len(ids)):
        embedding, logit = layer.embedding_table[ids[unit]], layer.visible_bias[ids[unit]]
        for dim in range(len(hidden)):
            logit += embedding[dim] * hidden[dim]
        visible[unit] = _ZERO if ids[unit] == PADDING_ID else _ONE / (_ONE + np.exp(-logit))


def pretrain_input_layer(
    state: ModelState,
    data: TrainingData,
    train_step: InputLayerStep,
    seed: int,
    progress: ProgressReporter,
) -> list[float]:
    """Return each batch's squared reconstruction error per row. Only an SNN has such a layer."""
    if not isinstance(state.model, SNN):
        return []
    config, rng = state.hyperparameters, np.random.default_rng([seed, 2])
    source = Subset(data.train, config.pretraining_rows)
    sampler, errors = NegativeSampler(source, data, config.negatives), []
    layer = InputLayerParameters(
        state.embedding_table.numpy(),
        state.model.bottom_bias.detach().numpy(),
        np.zeros(len(state.embedding_table), np.float32),
    )
    with progress.show_bar("pre-training", config.pretraining_epochs * len(source)) as advance:
        for _ in range(config.pretraining_epochs):
            for batch in iterate_batches(source):
                units = sampler.sample_units(batch.lookups[EMBEDDINGS_INPUT], rng)
                errors.append(train_step(layer, units, config, rng) / len(batch))
                advance(len(batch), "")
    return errors
