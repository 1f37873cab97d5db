"""The learner's settings, the state that each delta version stores, and its gradient interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import pydantic

from clickodds.arrays import Float32Array, Float64Array, IdArray
from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.manifest import Manifest
from clickodds.learning.events import LabelEvents


@dataclass(frozen=True)
class LearnerOptions:
    max_learned_values: int = 1_000_000
    """The limit on table rows in addition to those of the trained version."""
    max_rate_ratio: float = 4
    """The factor by which the positive rate may differ from the predicted rate."""
    label_window_seconds: float = 0
    """The time from an impression to its final labels."""


class LearnerState(pydantic.BaseModel):
    """Stored as `DeltaInfo.cursor`, and therefore atomically with what was learned."""

    trained_row_count: int
    shifts: list[float]
    """For each target, the change of its calibration offset since training."""
    rate_totals: list[list[float]]
    """The fields of a `RateWindow`."""
    timely_positives: list[float]
    late_positives: list[float]
    """Decayed counts of the positives that arrived within and after the label window."""
    clock_seconds: float = 0
    """The time that the updates cover. It stops while nothing is learned, and so does decay."""
    stream_cursor: str = ""
    impression_count: float = 0
    positive_count: float = 0
    """Totals of the primary target since training."""

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """A trained version, or a delta that another program wrote, has the initial state."""
        try:
            return cls.model_validate_json(manifest.delta.cursor if manifest.delta else "")
        except pydantic.ValidationError:
            zeros = [0.0] * len(manifest.labels)
            return cls(
                trained_row_count=manifest.table.rows,
                shifts=zeros,
                rate_totals=[zeros] * 4,
                timely_positives=zeros,
                late_positives=zeros,
            )


class GradientTrainer(Protocol):
    """The part of learning that needs PyTorch."""

    def train_rows(
        self,
        table: Float32Array,
        ids: IdArray,
        rows: LabelEvents,
        shifts: Float64Array,
        update_network: bool,
    ) -> None:
        """Make one pass over `rows`. Only the embeddings of `ids` change in `table`."""

    def export_network(self, network: bytes) -> dict[str, bytes]:
        """Return the bundle files after writing the current parameters into `network`."""

    def commit_network(self, is_accepted: bool) -> None:
        """Keep the current parameters, or restore those that were last accepted."""


TrainerFactory = Callable[[Bundle], GradientTrainer | None]
