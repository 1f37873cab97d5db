"""The statistics network: an MLP over count statistics, dense inputs and small embeddings."""

from collections.abc import Set

import numpy as np
import torch
from torch import Tensor, nn

from clickodds.arrays import Float64Array
from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.base import Model, build_hidden_layers

# Each count gives two log-odds: one that trusts a few observations, and one that needs many.
SMOOTHING_FACTORS = (0.5, 4.0)
LOG_COUNT_SCALE = 0.4
PIECE_COUNT = 12
# A standardized vector component is clipped, so that an outlier cannot saturate a probability.
MAX_STANDARD_SCORE = 6.0


class CountEncoder(nn.Module):
    """Maps [row_count, 2, group_count, target_count] counts to log-odds and log counts.

    Only the primary target has a log count, because the other targets count the same rows or fewer.
    """

    priors: Tensor

    def __init__(self, group_count: int, target_count: int) -> None:
        super().__init__()
        size = group_count * target_count
        self._target_count = target_count
        self.log_odds_size = len(SMOOTHING_FACTORS) * size
        self.output_size = self.log_odds_size + group_count
        self.register_buffer("priors", torch.ones(2, len(SMOOTHING_FACTORS), size))

    def set_priors(self, prior_counts: Float64Array) -> None:
        """`prior_counts` is [2, target_count]."""
        priors = prior_counts[:, None] * np.array(SMOOTHING_FACTORS)[:, None]
        self.priors.copy_(torch.from_numpy(priors).tile(self.priors.shape[2] // priors.shape[2]))

    def forward(self, counts: Tensor) -> Tensor:
        negatives, positives = counts.flatten(2).chunk(2, dim=1)
        odds = (positives + self.priors[1]) / (negatives + self.priors[0])
        if self._target_count > 1:
            negatives, positives = counts[..., 0].chunk(2, dim=1)
        totals = negatives + positives + 1
        return torch.cat([odds.flatten(1), totals.flatten(1)], dim=1).log()

    def expand_group_mask(self, mask: Tensor) -> Tensor:
        """Map a mask of groups to the mask of their outputs."""
        odds_mask = mask.repeat_interleave(self._target_count).tile(len(SMOOTHING_FACTORS))
        return torch.cat([odds_mask, mask])


class DenseEncoder(nn.Module):
    """Encodes a number piecewise-linearly between its quantiles, and standardizes a vector.

    A missing value is replaced by the median; its field's embedding and counts mark it as missing.
    """

    sources: Tensor
    medians: Tensor
    lower_bounds: Tensor
    inverse_widths: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self._piece_counts = [
            PIECE_COUNT if field.kind == "number" else 1
            for field in schema.fields
            for _ in range(field.dimension)
        ]
        self.output_size = sum(self._piece_counts)
        sources = np.repeat(np.arange(schema.dense_count), self._piece_counts)
        self.register_buffer("sources", torch.from_numpy(sources), persistent=False)
        self.register_buffer("medians", torch.zeros(schema.dense_count))
        self.register_buffer("lower_bounds", torch.zeros(self.output_size))
        self.register_buffer("inverse_widths", torch.zeros(self.output_size))

    def fit_bounds(self, dense: Tensor) -> Tensor:
        """Fit the encoding to sample rows. Return the factor that gives each output its scale."""
        bounds, scales = [], []
        for index, (column, piece_count) in enumerate(
            zip(dense.double().numpy().T, self._piece_counts, strict=True)
        ):
            values = column[~np.isnan(column)] if not np.isnan(column).all() else np.zeros(1)
            self.medians[index] = float(np.median(values))
            if piece_count == 1:
                radius = MAX_STANDARD_SCORE * values.std()
                bounds.append(values.mean() + np.array([-radius, radius]))
            else:  # Half of the mass is on distinct values, so a spike at 0 leaves other knots.
                distinct = np.unique(values)
                mixture = np.concatenate([values, distinct.repeat(len(values) // len(distinct))])
                bounds.append(np.quantile(mixture, np.linspace(0, 1, piece_count + 1)))
            scales += [MAX_STANDARD_SCORE if piece_count == 1 else 1.0] * piece_count
        widths = np.concatenate([np.diff(knots) for knots in bounds])
        self.lower_bounds.copy_(torch.from_numpy(np.concatenate([knots[:-1] for knots in bounds])))
        self.inverse_widths.copy_(torch.from_numpy((widths > 1e-30) / np.maximum(widths, 1e-30)))
        return torch.tensor(scales)

    def forward(self, dense: Tensor) -> Tensor:
        values = torch.where(dense.isnan(), self.medians, dense).clamp(-1e37, 1e37)
        pieces = values.index_select(1, self.sources) - self.lower_bounds
        return (pieces * self.inverse_widths).clamp(0, 1)


class StatisticsNetwork(Model):
    """By default, an ensemble member beside the model that the user names."""

    name = "statistics"
    uses_counts = True
    predicts_all_targets = True
    defaults = {
        "start": "random",
        "activation": "relu",
        "hidden": (128, 64),
        "factors": 4,
        "dropout": 0.2,
        "learning_rate": 2e-3,
        "weight_decay": 0.05,
        "table_rate": 0.1,
        "damping": 1.0,
        "prior": 30.0,
        "l2": 0.0,
    }
    multi_target_defaults = {"factors": 8}
    multi_target_grid = {"experts": (1, 4)}
    search_grid = {}
    centers: Tensor
    scales: Tensor

    def __init__(self, schema: Schema, config: ArchitectureConfig, target_count: int = 1) -> None:
        super().__init__(schema, config, target_count)
        self.embedding_dim = config.factors
        self.count_encoder = CountEncoder(self.field_count + len(schema.crosses), target_count)
        self._count_groups = [*((field.name,) for field in schema.fields), *schema.crosses]
        self.dense_encoder = DenseEncoder(schema)
        feature_count = self.count_encoder.output_size + self.dense_encoder.output_size
        self.register_buffer("centers", torch.zeros(feature_count))
        self.register_buffer("scales", torch.ones(feature_count))
        self._build_layers(config)

    def _build_layers(self, config: ArchitectureConfig) -> None:
        input_size = len(self.centers) + self.field_count * self.embedding_dim
        self.hidden = build_hidden_layers(input_size, config)
        self.output = nn.Linear(config.hidden[-1], 1, bias=False)
        self.linear = nn.Linear(len(self.centers), 1, bias=False)
        nn.init.zeros_(self.linear.weight)

    def fit_encoders(
        self, prior_counts: Float64Array, counts: Tensor, dense: Tensor | None
    ) -> None:
        """Fit the input transformations to sample rows, before training."""
        self.count_encoder.set_priors(prior_counts)
        count_size = self.count_encoder.output_size
        self.scales[self.count_encoder.log_odds_size : count_size] = LOG_COUNT_SCALE
        if dense is not None:
            self.scales[count_size:] = self.dense_encoder.fit_bounds(dense)
        self.centers.copy_(self._encode_inputs(counts, dense).mean(dim=0))

    def ignore_counts(self, field_names: Set[str]) -> None:
        """Disable the count inputs of these fields, and of the crosses that contain one."""
        mask = torch.tensor([not field_names.isdisjoint(group) for group in self._count_groups])
        count_scales = self.scales[: self.count_encoder.output_size]
        count_scales[self.count_encoder.expand_group_mask(mask)] = 0

    def forward(self, embeddings: Tensor, counts: Tensor, dense: Tensor | None = None) -> Tensor:
        features = (self._encode_inputs(counts, dense) - self.centers) * self.scales
        return self._compute_logits(features, embeddings)

    def _compute_logits(self, features: Tensor, embeddings: Tensor) -> Tensor:
        hidden = self.hidden(torch.cat([features, embeddings.flatten(1)], dim=1))
        linear: Tensor = self.linear(features)
        return (nn.functional.linear(hidden, self.output.weight, self.bias) + linear).squeeze(1)

    def _encode_inputs(self, counts: Tensor, dense: Tensor | None) -> Tensor:
        features: Tensor = self.count_encoder(counts)
        return (
            features if dense is None else torch.cat([features, self.dense_encoder(dense)], dim=1)
        )
