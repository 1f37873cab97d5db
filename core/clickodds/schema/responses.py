"""JSON response bodies, encoded by the service and decoded by `Client`.

Fields are serialized in declaration order. Optional fields are omitted when they are None.
"""

from typing import Annotated, Any

import msgspec

# The bounds appear in the OpenAPI document only, so decoding does not pay for validation.
Probability = Annotated[float, msgspec.Meta(extra_json_schema={"minimum": 0, "maximum": 1})]
Count = Annotated[int, msgspec.Meta(extra_json_schema={"minimum": 0})]
CandidateOrder = Annotated[list[int], msgspec.Meta(description="Candidate indices, best first.")]
TargetProbabilities = dict[str, list[Probability]] | None
"""Each label's probabilities, if the model has several targets."""


class PredictResponse(msgspec.Struct, omit_defaults=True):
    probability: Probability
    version: str
    targets: dict[str, Probability] | None = None


class BatchResponse(msgspec.Struct, omit_defaults=True):
    probabilities: list[Probability]
    version: str
    targets: TargetProbabilities = None


class RankResponse(msgspec.Struct, kw_only=True, omit_defaults=True):
    probabilities: list[Probability]
    ecpm: list[float] | None = None
    order: CandidateOrder
    version: str
    targets: TargetProbabilities = None


class ImpressionScores(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One score per candidate. An impression without candidates has a single score."""

    id: str | int
    probability: Probability | None = None
    probabilities: list[Probability]
    ecpm: list[float] | None = None
    order: CandidateOrder
    targets: TargetProbabilities = None


class OpenRtbResponse(msgspec.Struct):
    id: str | int
    imp: list[ImpressionScores]
    version: str


class FeedbackResponse(msgspec.Struct):
    """The number of new events, and of duplicates that were ignored."""

    stored: Count
    repeated: Count


class OutcomesResponse(msgspec.Struct):
    """The number of outcomes that are stored durably. The join discards duplicates later."""

    accepted: Count


class ForgetResponse(msgspec.Struct):
    """The number of deleted events."""

    deleted: Count


class TargetInfo(msgspec.Struct):
    """A target's positive rate per impression, and its validation metrics."""

    base_rate: float
    metrics: dict[str, float]


class ModelInfo(msgspec.Struct, omit_defaults=True):
    """Metadata of a model's live version."""

    name: str
    version: str
    model: str
    created: str
    label: str
    base_rate: float
    fields: list[dict[str, Any]]
    metrics: dict[str, float]
    example: Annotated[dict[str, Any], msgspec.Meta(description="A body for the predict route.")]
    targets: dict[str, TargetInfo] | None = None
    funnel: bool = False


class ErrorResponse(msgspec.Struct, omit_defaults=True):
    """An error message, with the zero-based row index and the field name when they are known."""

    error: str
    row: int | None = None
    field: str | None = None
