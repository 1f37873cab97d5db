"""Evaluating a model on a labeled log."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clickodds.arrays import Float32Array, HashArray, Int64Array
from clickodds.artifacts.bundle import Bundle
from clickodds.features.encoder import Encoder
from clickodds.inference.predictor import Predictor
from clickodds.schema.fields import Field, Schema
from clickodds.schema.log_columns import LOGGED_PROBABILITY
from clickodds.schema.normalization import NULL_TOKENS, Normalization
from clickodds_training.config.data_settings import ParseOptions, PositiveFraction
from clickodds_training.config.label_times import LabelTimeOptions
from clickodds_training.evaluation.logged_probabilities import read_logged_probabilities
from clickodds_training.evaluation.maturity import MaturityCorrector
from clickodds_training.evaluation.metrics import compute_metrics
from clickodds_training.evaluation.negative_rate import resolve_negative_rate
from clickodds_training.evaluation.scoring import open_log_for_model, score_batches
from clickodds_training.evaluation.targets import compute_target_weights, resolve_label_columns
from clickodds_training.evaluation.value_labels import format_value_label
from clickodds_training.io.data_source import LogError, find_column
from clickodds_training.io.joined_columns import JoinedColumn
from clickodds_training.io.labels import read_weights
from clickodds_training.io.log_reader import LogInput, LogReader, TableBatch
from clickodds_training.io.normalization import ColumnRole
from clickodds_training.io.target_labels import TargetLabelReader

MAX_GROUPS = 50
MISSING_GROUP, OTHER_GROUP = "(missing)", "(all others)"
_MAX_LABELS_PER_BATCH = 20 * MAX_GROUPS


class EvaluationOptions(LabelTimeOptions):
    """`label` and `weight` default to the columns used in training."""

    label: str | None = None
    weight: str | None = None
    negative_rate: PositiveFraction | None = None
    """The fraction of non-clicks that the log retains. See `resolve_negative_rate`."""
    by: str | None = None
    """The column to group metrics by."""
    rescore: bool = False
    """Score the rows even if the log has the probabilities that were served."""


@dataclass(frozen=True)
class LabeledPredictions:
    labels: Float32Array
    probabilities: Float32Array
    weights: Float32Array
    """Sample weights; those of non-clicks are divided by `negative_rate`."""
    log_weights: Float32Array
    """The weight column, uncorrected."""
    negative_rate: float
    negative_rate_basis: str

    def select_labeled(self, rows: Int64Array | slice = slice(None)) -> "LabeledPredictions":
        """Return those of `rows` whose label is known, which is when their weight is not NaN."""
        is_known = ~np.isnan(self.weights[rows])
        return replace(
            self,
            labels=self.labels[rows][is_known],
            probabilities=self.probabilities[rows][is_known],
            weights=self.weights[rows][is_known],
            log_weights=self.log_weights[rows][is_known],
        )

    def compute_metrics(self, rows: Int64Array | slice = slice(None)) -> dict[str, float]:
        labeled = self.select_labeled(rows)
        if not len(labeled.labels):
            return {"rows": 0, "clicks": 0}
        return compute_metrics(
            labeled.labels, labeled.probabilities, labeled.weights, labeled.log_weights
        )


# For a column that the model does not read: the region NA and the version 4.10 are groups.
_GROUP_RULES = Normalization(
    null_tokens=tuple(token for token in NULL_TOKENS if token != "NA"),
    unicode=True,
    trailing_zeros=True,
)


class _GroupBy:
    """Groups rows by one field's hash, so that 7, 07 and 7.0 are one group, as for the model."""

    def __init__(self, name: str, bundle: Bundle, log: LogReader) -> None:
        schema = bundle.manifest.inputs
        fields = {field.name: field for field in schema.fields}
        field = fields.get(find_column(name, list(fields)) or "")
        if field is None:
            field = Field(
                name=log.require_column(name, "named in --by"), normalization=_GROUP_RULES
            )
        elif field.kind not in ("category", "number"):  # Group by the entire list or text.
            field = Field(name=field.column)
        elif field.positions:
            field = field.model_copy(update={"positions": (), "dimension": 0})
        self.field = field
        tables = (
            bundle.load_lookup_tables(with_values=True)
            if field.column in schema.attribute_columns
            else ()
        )
        self.column = JoinedColumn(field.column, "verbatim", log, tables)
        self._encoder = Encoder(Schema(fields=(field,)))
        self._hashes: list[HashArray] = []
        self._labels = {int(self._encoder.missing_hashes[0]): MISSING_GROUP}

    def add_batch(self, batch: TableBatch) -> None:
        raw_batch = self._encoder.read_table(self.column.read_values(batch.table))
        self._hashes.append(hashes := self._encoder.hash_batch(raw_batch)[:, 0])
        distinct, first_rows, counts = np.unique(hashes, return_index=True, return_counts=True)
        for index in np.argsort(-counts, kind="stable")[:_MAX_LABELS_PER_BATCH].tolist():
            if (key := int(distinct[index])) not in self._labels:
                row = int(first_rows[index])
                self._labels[key] = format_value_label(self._encoder, raw_batch, row)

    def compute_group_metrics(self, predictions: LabeledPredictions) -> dict[str, dict[str, float]]:
        """Compute metrics for the `MAX_GROUPS` largest groups, and for the rest combined."""
        hashes = np.concatenate(self._hashes)
        distinct, counts = np.unique(hashes, return_counts=True)
        most_frequent = distinct[np.argsort(-counts, kind="stable")[:MAX_GROUPS]].tolist()
        keys = [key for key in most_frequent if key in self._labels]
        groups = {self._labels[key]: np.flatnonzero(hashes == key) for key in keys}
        if len(keys) < len(distinct):
            groups[OTHER_GROUP] = np.flatnonzero(~np.isin(hashes, np.array(keys, np.uint64)))
        return {name: predictions.compute_metrics(rows) for name, rows in groups.items()}


class Evaluator:
    """Scores a log once, and collects its labels, weights and groups in the same pass."""

    def __init__(
        self,
        predictor: Predictor,
        log: LogReader,
        options: EvaluationOptions,
        is_logged: bool = False,
    ) -> None:
        """With `is_logged`, the log's served probabilities replace the predictor's."""
        self._predictor, self._log, self._is_logged = predictor, log, is_logged
        manifest = predictor.manifest
        columns = resolve_label_columns(manifest, options.label)
        self._label_column = columns[manifest.label]
        for label, label_column in columns.items():
            if label == manifest.label or label != label_column:
                log.require_column(label_column, "the label; name another with --label")
        self._label_columns = {
            label: name for label, name in columns.items() if log.has_column(name)
        }
        self._weight_column = options.weight or None
        if not options.weight and (column := manifest.reading.weight) and log.has_column(column):
            self._weight_column = column
        self._group_by = _GroupBy(options.by, predictor.bundle, log) if options.by else None
        self._negative_rate = resolve_negative_rate(options.negative_rate, manifest.reading, log)
        self._maturity = MaturityCorrector(predictor, log, options, self._label_columns)

    def _score_log(self) -> Iterable[tuple[TableBatch, Float32Array]]:
        roles: dict[str, ColumnRole] = dict.fromkeys(self._label_columns.values(), "verbatim")
        if self._group_by:
            roles |= self._group_by.column.roles
        if self._weight_column:
            roles[self._weight_column] = "number"
        roles |= self._maturity.roles
        if self._is_logged:
            return read_logged_probabilities(self._log, self._predictor.manifest.labels, roles)
        return score_batches(self._predictor, self._log, roles)

    def collect_predictions(self) -> LabeledPredictions:
        """Return the primary target's labeled rows."""
        return self.collect_target_predictions()[self._predictor.manifest.label].select_labeled()

    def collect_target_predictions(self) -> dict[str, LabeledPredictions]:
        """Return all rows, for each target that has a column in the log."""
        manifest, chunks = self._predictor.manifest, []
        read_labels = TargetLabelReader(
            list(self._label_columns.values()),
            manifest.funnel,
            allow_missing=bool(manifest.targets),
        )
        for batch, probabilities in self._score_log():
            with batch.add_error_location():
                labels = read_labels(batch.table)
                self._maturity.add_batch(batch.table, labels)
                if self._weight_column:
                    weights = read_weights(batch.table, self._weight_column)
                else:
                    weights = np.ones(len(labels), np.float32)
                if self._group_by:
                    self._group_by.add_batch(batch)
            chunks.append((labels, probabilities, weights))
        labels, probabilities, log_weights = map(np.concatenate, zip(*chunks, strict=True))
        if not log_weights.any():
            raise LogError(f"{self._log.name}: every row has the weight 0")
        negative_rate, basis = self._negative_rate
        weights = np.where(labels[:, 0] == 0, log_weights / negative_rate, log_weights)
        probabilities = probabilities.reshape(len(labels), -1)
        indices = [manifest.labels.index(label) for label in self._label_columns]
        labels, factors = self._maturity.correct_labels(labels, probabilities[:, indices])
        weights = compute_target_weights(labels, weights, manifest.funnel) * factors
        weights = np.where(np.isnan(probabilities[:, indices]), np.nan, weights)
        return {
            label: LabeledPredictions(
                labels[:, index],
                probabilities[:, manifest.labels.index(label)],
                weights[:, index],
                log_weights,
                negative_rate,
                basis,
            )
            for index, label in enumerate(self._label_columns)
        }

    def _build_target_report(self, predictions: LabeledPredictions | None) -> dict[str, Any]:
        report: dict[str, Any] = dict.fromkeys(compute_metrics([0, 1], [0.5, 0.5]))
        report |= predictions.compute_metrics() if predictions else {"rows": 0, "clicks": 0}
        if self._group_by and predictions:
            report["groups"] = self._group_by.compute_group_metrics(predictions)
        return report

    def build_report(self) -> dict[str, Any]:
        """Compute metrics, corrected for downsampling. An undefined metric is None."""
        manifest, by_label = self._predictor.manifest, self.collect_target_predictions()
        reports = {
            label: self._build_target_report(by_label.get(label)) for label in manifest.labels
        }
        predictions = by_label[manifest.label]
        report = reports[manifest.label] | {
            "version": self._predictor.version,
            "probabilities": "logged" if self._is_logged else "scored",
            "label": self._label_column,
            "weight": self._weight_column,
            "negative_rate": predictions.negative_rate,
            "negative_rate_basis": predictions.negative_rate_basis,
        }
        report |= self._maturity.summary
        if self._group_by:
            report["by"] = self._group_by.field.name
        if manifest.targets:
            report["targets"] = reports
        return report


def evaluate_model(
    predictor: Predictor, data: LogInput, options: EvaluationOptions | None = None
) -> dict[str, Any]:
    """Return the report that `clickodds evaluate --json` prints."""
    options, manifest = options or EvaluationOptions(), predictor.manifest
    label_column = resolve_label_columns(manifest, options.label)[manifest.label]
    log = open_log_for_model(manifest, data, ParseOptions(label=label_column))
    is_logged = not options.rescore and log.has_column(LOGGED_PROBABILITY)
    return Evaluator(predictor, log, options, is_logged).build_report()
