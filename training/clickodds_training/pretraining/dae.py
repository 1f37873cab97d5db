"""Denoising autoencoders (Vincent et al. 2008) with tied weights.

Each layer is trained by SGD to reconstruct its input from a copy with random units set to zero.
"""

import numpy as np
import torch
from torch import Tensor

from clickodds.arrays import Float32Array
from clickodds_training.config.hyperparameters import Hyperparameters, PretrainingConfig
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

_ONE = np.float32(1)


def pretrain_dae(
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
    shape, learning_rate = units.ids.shape, np.float32(config.pretraining_rate)
    corrupted = units.values * (rng.random(shape, np.float32) >= config.corruption)
    scratch = np.empty((2, len(layer.hidden_bias)), np.float32), np.empty(shape[1], np.float32)
    return _run_sgd(layer, units, corrupted, learning_rate, *scratch)


@fastmath_kernel
def _run_sgd(
    layer: InputLayerParameters,
    units: SampledUnits,
    corrupted: Float32Array,
    learning_rate: np.float32,
    hidden_buffers: Float32Array,
    residuals: Float32Array,
) -> float:
    """Minimize the cross-entropy between each row's values and their reconstruction."""
    hidden, hidden_gradient, squared_error = hidden_buffers[0], hidden_buffers[1], 0.0
    for row in range(len(corrupted)):
        ids = units.ids[row]
        encode_units(layer, ids, corrupted[row], hidden)
        decode_units(layer, ids, hidden, residuals)
        for dim in range(len(hidden)):
            hidden_gradient[dim] = 0
        for unit in range(len(ids)):
            residuals[unit] -= units.values[row, unit]
            embedding, residual = layer.embedding_table[ids[unit]], residuals[unit]
            for dim in range(len(hidden)):
                hidden_gradient[dim] += residual * embedding[dim]
            squared_error += residual * residual
        for dim in range(len(hidden)):
            hidden_gradient[dim] *= hidden[dim] * (_ONE - hidden[dim])
            layer.hidden_bias[dim] -= learning_rate * hidden_gradient[dim]
        for unit in range(len(ids)):
            embedding = layer.embedding_table[ids[unit]]
            decoder_step = learning_rate * residuals[unit]
            encoder_step = learning_rate * corrupted[row, unit]
            for dim in range(len(hidden)):
                embedding[dim] -= decoder_step * hidden[dim] + encoder_step * hidden_gradient[dim]
            layer.visible_bias[ids[unit]] -= decoder_step
    return squared_error


@torch.enable_grad()
def compute_updates(
    layer: TiedLayer, visible: Tensor, config: Hyperparameters
) -> tuple[Tensor, ...]:
    """Return the negative gradient of half the squared reconstruction error."""
    weight, hidden_bias, visible_bias = (
        parameter.detach().requires_grad_() for parameter in layer.parameters()
    )
    traced = TiedLayer(weight, hidden_bias, visible_bias, layer.activation)
    corrupted = visible * (torch.rand_like(visible) >= config.corruption)
    loss = (traced.decode(traced.encode(corrupted)) - visible).square().sum(1).mean() / 2
    return torch.autograd.grad(-loss, traced.parameters())
