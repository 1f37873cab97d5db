"""Restricted Boltzmann machines, trained by one-step contrastive divergence (Hinton 2002).

A parameter's update is its statistic on the data minus its statistic on the reconstruction.
"""

import numpy as np
import torch
from torch import Tensor

from clickodds.arrays import Float32Array
from clickodds_training.config.hyperparameters import Activation, Hyperparameters, PretrainingConfig
from clickodds_training.data.training_data import TrainingData
from clickodds_training.models.state import ModelState
from clickodds_training.optim.kernels import fastmath_kernel
from clickodds_training.pretraining.hidden_layers import TiedLayer, pretrain_hidden_layers
from clickodds_training.pretraining.input_layer import (
    InputLayerParameters,
    decode_units,
    encode_units,
    pretrain_input_layer,
)
from clickodds_training.pretraining.negative_sampling import SampledUnits
from clickodds_training.progress import ProgressReporter


def pretrain_rbm(
    state: ModelState, data: TrainingData, seed: int, progress: ProgressReporter
) -> None:
    pretrain_input_layer(state, data, train_input_layer, seed, progress)
    pretrain_hidden_layers(state, data, compute_updates)


def train_input_layer(
    layer: InputLayerParameters,
    units: SampledUnits,
    config: PretrainingConfig,
    rng: np.random.Generator,
) -> float:
    (row_count, unit_count), hidden_size = units.ids.shape, len(layer.hidden_bias)
    noise = rng.random((row_count, hidden_size), np.float32)
    learning_rate = np.float32(config.pretraining_rate)
    scratch = np.empty((3, hidden_size), np.float32), np.empty(unit_count, np.float32)
    return _run_contrastive_divergence(layer, units, noise, learning_rate, *scratch)


@fastmath_kernel
def _run_contrastive_divergence(
    layer: InputLayerParameters,
    units: SampledUnits,
    noise: Float32Array,
    learning_rate: np.float32,
    hidden_buffers: Float32Array,
    reconstruction: Float32Array,
) -> float:
    hidden, states, negative_hidden = hidden_buffers[0], hidden_buffers[1], hidden_buffers[2]
    squared_error = 0.0
    for row in range(len(noise)):
        ids, values = units.ids[row], units.values[row]
        encode_units(layer, ids, values, hidden)
        for dim in range(len(hidden)):
            states[dim] = noise[row, dim] < hidden[dim]
        decode_units(layer, ids, states, reconstruction)
        encode_units(layer, ids, reconstruction, negative_hidden)
        for unit in range(len(ids)):
            embedding = layer.embedding_table[ids[unit]]
            positive_step = learning_rate * values[unit]
            negative_step = learning_rate * reconstruction[unit]
            for dim in range(len(hidden)):
                embedding[dim] += positive_step * hidden[dim] - negative_step * negative_hidden[dim]
            layer.visible_bias[ids[unit]] += positive_step - negative_step
            squared_error += (values[unit] - reconstruction[unit]) ** 2
        for dim in range(len(hidden)):
            layer.hidden_bias[dim] += learning_rate * (hidden[dim] - negative_hidden[dim])
    return squared_error


def compute_updates(
    layer: TiedLayer, visible: Tensor, config: Hyperparameters
) -> tuple[Tensor, ...]:
    hidden = layer.encode(visible)
    reconstruction = layer.decode(_sample_hidden_states(hidden, config.activation))
    negative_hidden = layer.encode(reconstruction)
    weight_update = (hidden.T @ visible - negative_hidden.T @ reconstruction) / len(visible)
    return weight_update, (hidden - negative_hidden).mean(0), (visible - reconstruction).mean(0)


def _sample_hidden_states(means: Tensor, activation: Activation) -> Tensor:
    """Sample from the distribution whose mean is the layer's activation."""
    if activation == "relu":  # Noisy rectified linear units (Nair and Hinton 2010).
        return (means + torch.randn_like(means) * (means > 0) * means.sigmoid().sqrt()).relu()
    low = -1 if activation == "tanh" else 0
    return torch.where(low + (1 - low) * torch.rand_like(means) < means, 1.0, low)
