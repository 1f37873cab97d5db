"""Greedy layer-wise pre-training of an MLP's hidden layers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from clickodds.errors import InputError
from clickodds_training.config.hyperparameters import Hyperparameters
from clickodds_training.data.training_data import TrainingData
from clickodds_training.models.state import ModelState

# These layers are small, so a sample of the rows is enough.
MAX_ROWS, BATCH_SIZE = 32_768, 128
# Dividing an input by less would make the layer amplify every later change of that input.
MIN_INPUT_STD = 0.1
# Divided by the square root of a layer's input size.
BASE_LEARNING_RATE = 0.02


@dataclass(frozen=True)
class TiedLayer:
    """An encoder and decoder with tied weights. Its visible units are standardized real numbers."""

    weight: Tensor
    """[hidden_size, visible_size]"""
    hidden_bias: Tensor
    visible_bias: Tensor
    activation: nn.Module

    def encode(self, visible: Tensor) -> Tensor:
        hidden: Tensor = self.activation(visible @ self.weight.T + self.hidden_bias)
        return hidden

    def decode(self, hidden: Tensor) -> Tensor:
        return hidden @ self.weight + self.visible_bias

    def parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.weight, self.hidden_bias, self.visible_bias


# Takes a batch of visible units, and returns the update direction of each of a layer's parameters.
UpdateRule = Callable[[TiedLayer, Tensor, Hyperparameters], tuple[Tensor, ...]]


@torch.no_grad()
def pretrain_hidden_layers(
    state: ModelState, data: TrainingData, update_rule: UpdateRule
) -> list[tuple[float, float]]:
    """Return each layer's mean squared reconstruction error before and after its training."""
    model, config = state.model.eval(), state.hyperparameters
    layers = getattr(model, "hidden", None)
    if not isinstance(layers, nn.Sequential):
        raise InputError(f"{config.model} has no single stack of hidden layers to pre-train")
    row_indices = np.arange(min(len(data.train), config.pretraining_rows, MAX_ROWS))
    captured_inputs: list[Tensor] = []
    with layers.register_forward_pre_hook(lambda _, args: captured_inputs.extend(args)):
        model(**state.build_inputs(data.train.take(row_indices)))
    inputs, errors = captured_inputs[0], []
    for index, layer in enumerate(layers):
        if isinstance(layer, nn.Linear):
            errors.append(_pretrain_layer(layer, layers[index + 1], inputs, config, update_rule))
        inputs = layer(inputs)
    return errors


def _pretrain_layer(
    linear: nn.Linear,
    activation: nn.Module,
    inputs: Tensor,
    config: Hyperparameters,
    update_rule: UpdateRule,
) -> tuple[float, float]:
    mean = inputs.mean(0)
    std = (inputs - mean).square().mean().sqrt().clamp(min=MIN_INPUT_STD)
    visible = (inputs - mean) / std
    layer = TiedLayer(linear.weight.data, linear.bias.data, torch.zeros_like(mean), activation)
    initial_error = _compute_reconstruction_error(layer, visible)
    learning_rate = BASE_LEARNING_RATE / linear.in_features**0.5
    for _ in range(config.pretraining_epochs):
        for batch in torch.split(visible, BATCH_SIZE):
            updates = update_rule(layer, batch, config)
            for parameter, update in zip(layer.parameters(), updates, strict=True):
                parameter.add_(update, alpha=learning_rate)
    final_error = _compute_reconstruction_error(layer, visible)
    # Fold the standardization into the layer.
    linear.weight.div_(std)
    linear.bias.sub_(linear.weight @ mean)
    return initial_error, final_error


def _compute_reconstruction_error(layer: TiedLayer, visible: Tensor) -> float:
    sample = visible[: 8 * BATCH_SIZE]
    return float((layer.decode(layer.encode(sample)) - sample).square().mean())
