"""The base class of all models, and the layers that they share."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from clickodds.features.pooling import PoolingMode
from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "sigmoid": nn.Sigmoid}

# An ordered sequence of candidate values for each hyperparameter.
SearchGrid = Mapping[str, Sequence[Any]]


class Model(nn.Module):
    """Maps pooled embeddings to logits. The embedding table is outside the module.

    `forward` takes `embeddings`, [batch_size, field_count, embedding_dim], and then the batch's
    other inputs by name. With the "sum" pooling mode, the field axis has size 1. It returns
    [batch_size] logits, including `bias`, or [batch_size, target_count] for several targets.

    The attribute names of parameters, submodules and persistent buffers are the keys of a
    bundle's weights.npz. Renaming one breaks warm starts from existing bundles.
    """

    name: ClassVar[str]
    pooling_mode: ClassVar[PoolingMode] = "fields"
    uses_history: ClassVar[bool] = False
    uses_counts: ClassVar[bool] = False
    """Whether it takes the count statistics and dense values."""
    predicts_all_targets: ClassVar[bool] = False
    """Whether it has one output per target. Other models predict the primary target only."""
    uses_weighted_pooling: ClassVar[bool] = False
    """Whether an embedding ends with its pooling weight; see `optim.weighted_pooling`."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """This model's overrides of the default hyperparameters."""
    multi_target_defaults: ClassVar[Mapping[str, Any]] = {}
    """Further overrides if there are several targets."""
    multi_target_grid: ClassVar[SearchGrid] = {}
    """Extends `search_grid` if there are several targets and the effort is above 1."""
    variants: ClassVar[Sequence[Mapping[str, Any]]] = ()
    """Alternative sets of overrides. The search tries each, and continues from the best."""
    search_grid: ClassVar[SearchGrid] = {
        "l2": (0.0, 0.0002, 0.001, 0.005, 0.025, 0.1),
        "learning_rate": (1e-5, 5e-5, 3e-4, 1e-3, 3e-3),
        "table_rate": (0.005, 0.02, 0.05, 0.15),
    }

    def __init__(self, schema: Schema, config: ArchitectureConfig, target_count: int = 1) -> None:
        super().__init__()
        self.target_count = target_count
        self.field_count = len(schema.fields)
        self.embedding_dim = 1 + config.factors
        """As in an FM, an embedding is a linear weight followed by a latent vector."""
        self.bias = nn.Parameter(torch.zeros(target_count))

    def squeeze_targets(self, logits: Tensor) -> Tensor:
        """Drop the last axis if there is one target. ONNX cannot squeeze any other size."""
        return logits.squeeze(-1) if self.target_count == 1 else logits

    def initialize_from_fm(
        self, embedding_table: Tensor, sample_embeddings: Tensor, norm_ratios: Tensor
    ) -> None:
        """Set the parameters to reproduce an FM's logits, if the architecture can.

        `bias` already holds the FM's bias.

        Args:
            embedding_table: The FM's embeddings. May be modified in place.
            sample_embeddings: Pooled embeddings of sample rows. May be modified in place.
            norm_ratios: [id_count]: the fraction of a latent vector's squared norm that remains
                after its field's mean pooling.
        """


def build_hidden_layers(input_size: int, config: ArchitectureConfig) -> nn.Sequential:
    """Stack a linear layer, an activation and dropout for each size in `config.hidden`."""
    layers = nn.Sequential()
    for in_features, out_features in pairwise((input_size, *config.hidden)):
        layers.append(nn.Linear(in_features, out_features))
        layers.append(ACTIVATIONS[config.activation]())
        layers.append(Dropout(config.dropout))
    return layers


class Dropout(nn.Module):
    """Inverted dropout that never drops the first `spared` units.

    Rows share `MASK_COUNT` masks, because on a CPU one mask per row costs as much as the layer.
    """

    MASK_COUNT = 64
    spared: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("spared", torch.tensor(0))

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return inputs
        keep = torch.rand(self.MASK_COUNT, *inputs.shape[1:], device=inputs.device) >= self.rate
        masks = keep.to(inputs.dtype) / (1 - self.rate)
        masks[..., : self.spared] = 1
        if len(inputs) % self.MASK_COUNT:
            return inputs * masks[torch.arange(len(inputs), device=inputs.device) % self.MASK_COUNT]
        return (inputs.reshape(-1, *masks.shape) * masks).flatten(0, 1)
