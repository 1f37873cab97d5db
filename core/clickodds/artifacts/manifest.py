"""The schema of manifest.json. Field names are part of the stored format."""

import math
from typing import Any, Literal, Self

import pydantic
from numpy.typing import NDArray

from clickodds.artifacts.delay_model import DelayModel
from clickodds.artifacts.position_effects import PositionEffects
from clickodds.artifacts.versions import VERSION_PATTERN
from clickodds.features.pooling import PoolingMode
from clickodds.schema.base import FrozenModel
from clickodds.schema.fields import Schema, TimeFormat
from clickodds.schema.openrtb.mapping import RequestMapping

FORMAT_VERSION = 2


class TableShape(FrozenModel):
    """The embedding table's id count (`rows`), dimension (`width`) and pooling mode (`layout`)."""

    rows: int
    width: int
    layout: PoolingMode
    count_columns: int = 0
    """The number of trailing columns that hold count statistics: two per target, or none."""


class Calibration(FrozenModel):
    """Platt scaling plus the correction for negative downsampling.

    The graph outputs sigmoid(scale * logit + shift + ln(negative_rate)).
    """

    scale: float = 1.0
    shift: float = 0.0
    negative_rate: float = pydantic.Field(default=1.0, gt=0, le=1)
    """The fraction of negative examples that the training data retained."""

    @property
    def offset(self) -> float:
        """The constant term of the calibrated logit."""
        return self.shift + math.log(self.negative_rate)

    def apply(self, logits: NDArray[Any], negative_rate: float | None = None) -> NDArray[Any]:
        """Compute calibrated logits. `negative_rate` overrides the stored rate."""
        if negative_rate is None:
            negative_rate = self.negative_rate
        calibrated: NDArray[Any] = self.scale * logits + self.shift + math.log(negative_rate)
        return calibrated


class Target(FrozenModel):
    """One of the labels that a model predicts."""

    label: str
    calibration: Calibration = Calibration()
    """In a funnel, it applies to the logit of this stage given the preceding one."""
    base_rate: float
    """The positive rate per impression, corrected for negative downsampling."""
    metrics: dict[str, float] = {}
    """Measured on the validation set."""


class FieldStatistics(FrozenModel):
    """Out-of-vocabulary and missing rates on the validation set: the baseline for data drift."""

    unseen: float
    missing: float


class Checksum(FrozenModel):
    size: int
    sha256: str


class _ExtensibleSection(FrozenModel):
    """Ignores unknown keys, so that a later release can add some within the same format."""

    model_config = pydantic.ConfigDict(extra="ignore")


class StoredParseOptions(_ExtensibleSection):
    """The options with which the training data was parsed."""

    encoding: str = "utf-8"
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    label: str = "click"
    openrtb: RequestMapping | None = None


class CountSettings(_ExtensibleSection):
    """How the table's count statistics were computed."""

    smoothing: float
    secondary_smoothing: tuple[float, ...] = ()
    """The smoothing of each secondary target."""
    half_life: float | None = None
    """The seconds in which an observation loses half of its weight. None disables decay."""
    latest_time: int | None = None
    """The time to which the counts are decayed, in milliseconds since the epoch."""

    def compute_decay(self, time: int | None) -> float:
        """Return the factor that decays the counts to a later `time`."""
        if self.half_life is None or self.latest_time is None or time is None:
            return 1.0
        return math.exp2(-max(time - self.latest_time, 0) / 1000 / self.half_life)


class DataSummary(_ExtensibleSection):
    """How the training data was read. `evaluate` and `score` read their input the same way."""

    layouts: tuple[str, ...] = ()
    """The detected input formats."""
    preset: str = "none"
    spelling: StoredParseOptions = StoredParseOptions()
    weight: str | None = None
    """The name of the sample weight column."""
    time: str | None = None
    """The name of the timestamp column."""
    time_format: TimeFormat = "auto"
    time_of_day: str | None = None
    """The column that completes `time`, if that holds dates without a time."""
    negative_rate: float = 1.0
    """The fraction of negative examples in the input files, before further downsampling."""
    downsampled_files: tuple[Checksum, ...] = ()
    """The input files if `negative_rate` is below 1, so that `evaluate` recognizes them."""
    numeric_ids: tuple[str, ...] = ()
    """Categorical columns whose values are numbers."""
    min_count: int = 1
    """The minimum frequency of a value in the vocabulary."""
    rows: dict[str, int] = {}
    """Row count by split."""
    clicks: dict[str, int] = {}
    """Positive label count by split."""
    reasons: dict[str, str] = {}
    """For each field, the reason for its inferred type."""
    notes: tuple[str, ...] = ()
    """Warnings about the data."""
    counting: CountSettings | None = None
    delays: dict[str, DelayModel] = {}
    """By label, for each label that has a time column."""
    position: PositionEffects | None = None

    @property
    def is_corrected(self) -> bool:
        return bool(self.delays or self.position)


class EnsembleMember(_ExtensibleSection):
    share: float
    """The member's weight in the ensemble's logit."""
    secondary_weights: tuple[float, ...] = ()
    """Its weight in the logit of each secondary target."""
    recipe: dict[str, Any]
    """The member's hyperparameters, which the training package validates."""


class TrainingSummary(_ExtensibleSection):
    """How the model was trained."""

    seed: int = 0
    rows: int = 0
    """The row count of the training split."""
    refitted: bool = False
    """Whether the final model was also trained on the validation split."""
    warm_start: str | None = None
    """The version that initialized the weights."""
    best_epochs: tuple[float, ...] = ()
    multiplications_a_row: int = 0
    """The inference cost per row."""
    members: tuple[EnsembleMember, ...] = ()


class BundleMetadata(FrozenModel):
    """The part of the manifest that training provides."""

    model: str
    label: str
    inputs: Schema
    table: TableShape
    history_length: int = 0
    """The number of past user events that the graph takes as input."""
    calibration: Calibration = Calibration()
    base_rate: float
    """The positive rate of the traffic, corrected for negative downsampling."""
    metrics: dict[str, float] = {}
    """Measured on the validation set."""
    shares: dict[str, FieldStatistics] = {}
    example: dict[str, Any] = {}
    """An example request with no rare value of the log. The service shows it without a token."""
    reading: DataSummary = DataSummary()
    training: TrainingSummary = TrainingSummary()
    targets: tuple[Target, ...] = ()
    """One entry per column of the graph's output, or empty if the model has one target. The first
    is the primary target, which `label`, `calibration`, `base_rate` and `metrics` describe."""
    funnel: bool = False
    """Whether each label can be positive only if the preceding one is."""

    @pydantic.model_validator(mode="after")
    def _validate_targets(self) -> Self:
        labels = self.labels
        if len(self.targets) == 1 or labels[0] != self.label or len(set(labels)) < len(labels):
            raise ValueError(
                f"targets must be empty, or two or more distinct labels starting with "
                f"{self.label!r}; got {labels}"
            )
        return self

    @property
    def labels(self) -> tuple[str, ...]:
        """The label of every target, starting with the primary one."""
        return tuple(target.label for target in self.targets) or (self.label,)

    @property
    def all_targets(self) -> tuple[Target, ...]:
        """Like `targets`, but with one entry if the model has one target."""
        return self.targets or (Target.model_validate(self, from_attributes=True),)


class DeltaInfo(FrozenModel):
    """A delta version's position in its chain."""

    parent: str = pydantic.Field(pattern=VERSION_PATTERN)
    sequence: pydantic.PositiveInt
    """Increases with each delta version of one origin."""
    parent_snapshot: str
    """The nearest ancestor that stores all of its files."""
    is_snapshot: bool = False
    """Whether this version stores all of its files too, so that opening it needs no ancestor."""
    inherited_files: tuple[str, ...] = ()
    """The entries of `Manifest.files` that an ancestor stores."""
    chain_length: int
    """The number of versions after `parent_snapshot`, including this one."""
    chain_bytes: int
    """The size of the changes in those versions."""
    cursor: str = ""
    """The learner's position in its event stream. Opaque to everything else."""


class Manifest(BundleMetadata):
    format_version: int
    version: str
    created: str
    files: dict[str, Checksum]
    """A delta version lists the embedding table and the vocabulary only if it is a snapshot."""
    delta: DeltaInfo | None = None

    @property
    def stored_files(self) -> dict[str, Checksum]:
        """The files in the version's own directory."""
        inherited_files = self.delta.inherited_files if self.delta else ()
        return {name: file for name, file in self.files.items() if name not in inherited_files}

    @property
    def snapshot(self) -> str:
        """The nearest version that stores all of its files, which may be this one."""
        if self.delta is None or self.delta.is_snapshot:
            return self.version
        return self.delta.parent_snapshot
