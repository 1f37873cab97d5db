"""The statistics network for several targets: a shared bottom, and a tower for each target."""

import math

import torch
from torch import Tensor, nn

from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.base import ACTIVATIONS, Dropout, build_hidden_layers
from clickodds_training.models.statistics import SMOOTHING_FACTORS, StatisticsNetwork

TOWER_SIZE = 32
# The FM term has the magnitude of at most this many field pairs. A sum of hundreds overfits.
MAX_EFFECTIVE_PAIRS = 6
_MODULES_PER_LAYER = 3


class MultiTargetNetwork(StatisticsNetwork):
    """Frequent targets dominate a shared bottom, so a tower reads its target's counts directly.

    The shared bottom reads one log-odds per target and group, which halves its first layer.
    """

    def _build_layers(self, config: ArchitectureConfig) -> None:
        target_count, log_odds_size = self.target_count, self.count_encoder.log_odds_size
        common_size = len(self.centers) - log_odds_size
        embedding_size = self.field_count * self.embedding_dim
        input_size = log_odds_size // len(SMOOTHING_FACTORS) + common_size + embedding_size
        # The experts are computed as one wide layer.
        sizes = (*config.hidden[:-1], config.experts * config.hidden[-1])
        self.hidden = build_hidden_layers(input_size, config.model_copy(update={"hidden": sizes}))
        self.gates = None
        if config.experts > 1:
            self.gates = nn.Linear((input_size, *sizes)[-2], config.experts * target_count)
        self.output = nn.Linear(config.hidden[-1], target_count, bias=False)
        self.linear = nn.Linear(common_size, target_count, bias=False)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.linear.weight)

        own_size = log_odds_size // target_count
        bound = (own_size + own_size / len(SMOOTHING_FACTORS)) ** -0.5
        self.log_odds_weight = nn.Parameter(torch.zeros(own_size, target_count))
        self.tower_weight = nn.Parameter(
            torch.empty(target_count, own_size, TOWER_SIZE).uniform_(-bound, bound)
        )
        self.tower_common = nn.Linear(common_size, target_count * TOWER_SIZE)
        self.tower_activation = nn.Sequential(
            ACTIVATIONS[config.activation](), Dropout(config.dropout)
        )
        self.tower_output = nn.Parameter(torch.zeros(target_count, TOWER_SIZE))
        self.pair_weight = nn.Parameter(torch.ones(self.embedding_dim, target_count))
        pair_count = math.comb(self.field_count, 2)
        self._pair_scale = MAX_EFFECTIVE_PAIRS / max(pair_count, MAX_EFFECTIVE_PAIRS) / 2

    def _compute_logits(self, features: Tensor, embeddings: Tensor) -> Tensor:
        size = self.count_encoder.log_odds_size
        log_odds, common = features[:, :size], features[:, size:]
        smoothest = log_odds[:, -size // len(SMOOTHING_FACTORS) :]
        shared = self._apply_shared_bottom(torch.cat([smoothest, common, embeddings.flatten(1)], 1))
        log_odds = torch.unflatten(log_odds, 1, (-1, self.target_count))
        linear: Tensor = self.linear(common) + (log_odds * self.log_odds_weight).sum(dim=1)
        # An FM for each target: the members that learn pairwise effects predict the primary only.
        pairs = (embeddings.sum(dim=1).square() - embeddings.square().sum(dim=1)) * self._pair_scale
        towers = self._apply_towers(log_odds, common)
        return shared + towers + linear + pairs @ self.pair_weight + self.bias

    def _apply_towers(self, log_odds: Tensor, common: Tensor) -> Tensor:
        """`log_odds` is [row_count, feature_count, target_count]."""
        own = torch.bmm(log_odds.permute(2, 0, 1).contiguous(), self.tower_weight).transpose(0, 1)
        hidden = own + torch.unflatten(self.tower_common(common), 1, (self.target_count, -1))
        logits: Tensor = (self.tower_activation(hidden) * self.tower_output).sum(dim=2)
        return logits

    def _apply_shared_bottom(self, inputs: Tensor) -> Tensor:
        """With experts, each target's output layer reads its own mixture of them, as in MMoE."""
        layers = list(self.hidden)
        shared = nn.Sequential(*layers[:-_MODULES_PER_LAYER])(inputs)
        experts = nn.Sequential(*layers[-_MODULES_PER_LAYER:])(shared)
        if self.gates is None:
            logits: Tensor = self.output(experts)
            return logits
        logits = self.output(torch.unflatten(experts, 1, (-1, self.output.in_features)))
        weights: Tensor = torch.unflatten(self.gates(shared), 1, (-1, self.target_count))
        return torch.sum(weights.softmax(dim=1) * logits, dim=1)
