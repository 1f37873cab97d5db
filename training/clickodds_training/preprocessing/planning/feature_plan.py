"""`FeaturePlan`, and the column specs that the user declares in the settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field

from clickodds.errors import InputError
from clickodds.features.lookup_table import LookupTable
from clickodds.schema.fields import Field, FieldKind, Schema, TimeFormat
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.data_source import ColumnSpec, find_column
from clickodds_training.io.log_reader import LogReader, get_column_roles
from clickodds_training.io.normalization import ColumnRole
from clickodds_training.preprocessing.profiling.column_types import ColumnType
from clickodds_training.preprocessing.profiling.log_profiles import ProvisionalTypes

KINDS_BY_OPTION: dict[str, FieldKind] = {
    "numeric": "number",
    "categorical": "category",
    "list": "list",
    "text": "text",
}
MAX_TARGET_COUNT = 32
DECLARED_REASON = "set by an option"
LABEL_PURPOSE = "the label; specify another with --label"


@dataclass(frozen=True, kw_only=True)
class FeaturePlan:
    """The output of planning: how to parse and encode each column of a log."""

    schema: Schema
    labels: tuple[str, ...]
    """The column of each target, starting with the primary one."""
    funnel: bool
    weight: str | None
    time: str | None
    time_format: TimeFormat
    time_of_day: str | None = None
    """The column that completes `time`, if that holds dates without a time."""
    preset: str
    reasons: dict[str, str]
    """The reason for each field's type, by field name."""
    unfitted_indices: tuple[int, ...] = ()
    """The numeric fields whose bucket boundaries remain to be fitted on the training rows."""
    numeric_ids: tuple[str, ...] = ()
    """Categorical columns with numeric values, which may contain thousands separators."""
    pinned_columns: frozenset[str] = frozenset()
    """Columns that neither leakage detection nor the unseen value check may exclude."""
    inferred_columns: frozenset[str] = frozenset()
    """Columns whose kind is a guess, because no option, format or preset gives it."""
    provisional_types: ProvisionalTypes | None = None
    """Set if the types come from the first rows only."""
    lookup_tables: tuple[LookupTable, ...] = ()
    joined_columns: tuple[str, ...] = ()
    """Schema columns that a lookup table has and the log does not."""
    label_times: dict[int, str] = dataclass_field(default_factory=dict)
    """By target index, the column with the time at which the label became positive."""
    detected_label_times: dict[int, str] = dataclass_field(default_factory=dict)
    """Such columns that no option names. They are read only to check for immature rows."""

    @property
    def column_roles(self) -> dict[str, ColumnRole]:
        """The columns to request from `LogReader.read_batches`."""
        roles = {
            name: role
            for name, role in get_column_roles(self.schema, self.numeric_ids).items()
            if name not in self.joined_columns
        }
        for label in self.labels:
            roles[label] = "verbatim"
        if self.weight:
            roles[self.weight] = "number"
        label_times = self.label_times | self.detected_label_times
        for column in filter(None, (self.time, self.time_of_day, *label_times.values())):
            roles[column] = "time"
        return roles

    def with_reasons(self, types: Mapping[str, ColumnType]) -> "FeaturePlan":
        """Return a plan whose inferred fields have the reasons in `types`."""
        inferred = {name: each.reason for name, each in types.items() if each.reason}
        reasons = {name: inferred.get(name, reason) for name, reason in self.reasons.items()}
        return replace(self, reasons=reasons, provisional_types=None)

    def find_unfitted_indices(self, fields: Sequence[Field]) -> tuple[int, ...]:
        """Return `unfitted_indices` relative to `fields`, a subset of the schema's fields."""
        unfitted = [self.schema.fields[index] for index in self.unfitted_indices]
        return tuple(index for index, field in enumerate(fields) if field in unfitted)

    def exclude_columns(self, reasons: Mapping[str, str]) -> "FeaturePlan":
        """Return a plan without the columns in `reasons`, which maps each to its reason."""
        fields = [field for field in self.schema.fields if field.column not in reasons]
        excluded = {**reasons, **self.schema.left_out}
        return replace(
            self,
            schema=self.schema.with_fields(*fields).model_copy(update={"left_out": excluded}),
            reasons={field.name: self.reasons[field.name] for field in fields},
            unfitted_indices=self.find_unfitted_indices(fields),
        )


def create_conflict_error(column: str) -> InputError:
    return InputError(f"column {column!r} is assigned conflicting roles")


def resolve_labels(log: LogReader, settings: DataSettings) -> tuple[str, ...]:
    """Return the log's name for each label column."""
    # The name of a single label may contain a comma.
    names = (settings.label,) if log.has_column(settings.label) else settings.labels
    labels = tuple(log.require_column(name, LABEL_PURPOSE) for name in names)
    if duplicates := [label for label in labels if labels.count(label) > 1]:
        raise InputError(f"--label lists the column {duplicates[0]!r} twice")
    if len(labels) > MAX_TARGET_COUNT:
        raise InputError(f"--label lists {len(labels)} columns; the limit is {MAX_TARGET_COUNT}")
    if settings.funnel and len(labels) < 2:
        raise InputError("--funnel needs two or more labels, as in --label click,conversion")
    return labels


def collect_declared_specs(
    log: LogReader, settings: DataSettings, labels: Sequence[str], weight: str | None
) -> dict[str, ColumnSpec]:
    """Return the spec of each column that an option names. Reject conflicting options."""
    declarations: list[tuple[str, ColumnSpec]] = [(label, "is the label") for label in labels]
    if weight:
        declarations.append((weight, "is the sample weight"))
    for name in settings.feedback:
        if (column := log.require_column(name, "listed in --feedback")) not in labels:
            declarations.append((column, "is feedback, used only in the user history"))
    for name in settings.ignore:
        column = find_column(name, log.columns) or log.require_column(name, "listed in --ignore")
        declarations.append((column, "is listed in --ignore"))
    for option, kind in KINDS_BY_OPTION.items():
        for name in getattr(settings, option):
            column = log.require_column(name, f"listed in --{option}")
            declarations.append((column, Field(name=column, kind=kind)))
    specs: dict[str, ColumnSpec] = {}
    for column, spec in declarations:
        if specs.setdefault(column, spec) != spec:
            raise create_conflict_error(column)
    return specs
