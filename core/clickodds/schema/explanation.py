"""The result of explaining one prediction, returned by `Predictor`, `Client` and the service."""

from typing import Annotated, Literal

import msgspec

from clickodds.schema.responses import Probability

ValueStatus = Literal["known", "unseen", "missing"]


class ListItem(msgspec.Struct):
    """One item of a list field, or one token of a text field."""

    value: str
    unseen: bool


class FieldContribution(msgspec.Struct):
    """One field's Shapley value, and how the encoder interpreted its input."""

    field: str
    column: str
    contribution: Annotated[float, msgspec.Meta(description="Added to the baseline's logit.")]
    status: ValueStatus
    """A list or text field is unseen when all its items are unseen."""
    value: str | None = None
    derived: str | None = None
    """The bucket of a numeric field, or the output of a derivation."""
    items: list[ListItem] = []
    """The list items or text tokens that remain after truncation to the maximum length."""
    targets: dict[str, float] | msgspec.UnsetType = msgspec.UNSET
    """With several targets: the contribution to each label's logit."""


class AttentionWeight(msgspec.Struct):
    """One event in the user's history, with its attention weight."""

    item: str
    weight: Probability
    time: str
    feedback: list[str]
    """Names of the feedback flags that are set."""


class Explanation(msgspec.Struct):
    probability: Probability
    baseline: Annotated[
        Probability, msgspec.Meta(description="The probability if every value were unseen.")
    ]
    version: str
    contributions: list[FieldContribution]
    ignored: list[str]
    """Columns of the row that the model does not read."""
    attention: list[AttentionWeight] | msgspec.UnsetType = msgspec.UNSET
    """History models only: the user's events, most recent first."""
    targets: dict[str, Probability] | msgspec.UnsetType = msgspec.UNSET
    """With several targets: each label's probability."""
    baselines: dict[str, Probability] | msgspec.UnsetType = msgspec.UNSET
    """With several targets: each label's baseline."""
