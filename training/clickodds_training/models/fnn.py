"""FNN (Zhang, Du and Wang 2016, section 3.1): an MLP over a factorization machine's embeddings."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.base import Dropout, Model, build_hidden_layers
from clickodds_training.models.fm import compute_fm_logits

# The hidden units whose weighted sum approximates one function: x, or x^2 / 2.
UNITS_PER_FUNCTION = 6
# The approximation covers this many standard deviations of x on each side of the mean.
APPROXIMATION_RANGE = 6
# Large steps for frequent values and strong shrinkage of rare ones let an MLP learn interactions.
HIGH_LEARNING_RATE_PRESET = {
    "activation": "relu",
    "learning_rate": 3e-3,
    "table_rate": 0.5,
    "damping": 1.0,
    "prior": 4.0,
    "l2": 0.0,
}


class FNN(Model):
    name = "fnn"
    # Starting from the FM's logits is best on small logs, and from only its embeddings on large.
    variants = ({"start": "fm-table", **HIGH_LEARNING_RATE_PRESET},)
    search_grid = {
        "prior": (0.0, 0.25, 1.0, 4.0, 12.0),
        "learning_rate": (1e-5, 5e-5, 3e-4, 1e-3, 3e-3),
        "table_rate": (0.005, 0.02, 0.05, 0.15, 0.5, 1.5),
        "l2": (0.0, 0.001, 0.005, 0.025),
    }

    def __init__(self, schema: Schema, config: ArchitectureConfig) -> None:
        super().__init__(schema, config)
        # The paper's constant input w0 is folded into the first layer's bias.
        self.hidden = build_hidden_layers(self.field_count * self.embedding_dim, config)
        self.output = nn.Linear(config.hidden[-1], 1, bias=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        inputs = embeddings.flatten(1)  # Equations 4 and 5
        hidden = self.hidden(inputs)  # Equations 3 and 2
        return nn.functional.linear(hidden, self.output.weight, self.bias).squeeze(1)  # Equation 1

    def initialize_from_fm(
        self, embedding_table: Tensor, sample_embeddings: Tensor, norm_ratios: Tensor
    ) -> None:
        """Set the first units of each layer so that the network approximates the FM's logits.

        Random layers must first learn to multiply, and a small log has too few rows for that.
        With u = w - |v|^2 / 2 for each value, the logit is the sum of u plus half the square of
        each factor's sum over the fields. A few units approximate each of these terms.
        """
        linears = [layer for layer in self.hidden if isinstance(layer, nn.Linear)]
        dropouts = [layer for layer in self.hidden if isinstance(layer, Dropout)]
        unit_count = min(
            UNITS_PER_FUNCTION,
            linears[0].out_features // self.embedding_dim,
            *(layer.out_features for layer in linears[1:]),
        )
        if unit_count < 3:
            return
        fm_logits = compute_fm_logits(sample_embeddings)
        embedding_table[:, 0] -= norm_ratios * embedding_table[:, 1:].square().sum(-1) / 2
        sample_embeddings[..., 0] -= sample_embeddings[..., 1:].square().sum(-1) / 2

        # The functions' arguments are `projection` times the layer's input, plus `offset`.
        arguments = sample_embeddings.sum(1)  # [row_count, embedding_dim]
        projection, offset = torch.eye(self.embedding_dim).repeat(1, self.field_count), 0.0
        for (layer, next_layer), dropout in zip(
            pairwise([*linears, self.output]), dropouts, strict=True
        ):
            reserved = unit_count * len(projection)
            approximations = [
                self._approximate_function(column, unit_count, quadratic=index > 0)
                for index, column in enumerate(arguments.T)
            ]
            slopes, biases, coefficients, intercepts = zip(*approximations, strict=True)
            unit_slopes = torch.cat(slopes)
            unit_projections = projection.repeat_interleave(unit_count, dim=0)
            layer.weight[:reserved] = unit_slopes[:, None] * unit_projections
            layer.bias[:reserved] = torch.cat(biases) + unit_slopes * offset
            dropout.spared.fill_(reserved)
            # Later layers approximate one function: the identity, applied to the logit.
            arguments, offset = fm_logits[:, None], float(sum(intercepts))
            padding = (0, next_layer.in_features - reserved)
            projection = nn.functional.pad(torch.cat(coefficients), padding)[None]
        self.output.weight.copy_(projection)
        self.bias.add_(offset)

    def _approximate_function(
        self, samples: Tensor, unit_count: int, quadratic: bool
    ) -> tuple[Tensor, ...]:
        """Approximate x, or x^2 / 2 if `quadratic`, for x distributed like `samples`.

        Returns:
            The slopes, biases, coefficients and intercept in the approximation
            coefficients . activation(slopes * x + biases) + intercept.
        """
        mean = samples.mean()
        radius = APPROXIMATION_RANGE * samples.std(correction=0).clamp(min=0.05)
        grid = torch.linspace(-1, 1, 101)
        knots = torch.linspace(-1, 1, unit_count + 1)[:-1] + 1 / unit_count
        steepness, activation = unit_count / 3, self.hidden[1]
        basis = nn.functional.pad(activation(steepness * (grid[:, None] - knots)), (0, 1), value=1)
        points = mean + radius * grid
        targets = points * points / 2 if quadratic else points
        weighted_basis = basis.T * torch.exp(-APPROXIMATION_RANGE * grid.abs())
        # Ridge regularization keeps the coefficients small, and so stable under fine-tuning.
        ridge = 1e-4 * torch.eye(unit_count + 1)
        solution = torch.linalg.solve(weighted_basis @ basis + ridge, weighted_basis @ targets)
        slopes = (steepness / radius).expand(unit_count)
        return slopes, -steepness * knots - slopes * mean, solution[:-1], solution[-1]
