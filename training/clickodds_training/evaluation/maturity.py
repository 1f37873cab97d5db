"""Corrects an evaluation for the rows whose delayed labels may still become positive."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from clickodds.arrays import Float32Array, Float64Array, HashArray, Int64Array
from clickodds.artifacts.delay_model import DelayModel, compute_negative_weights
from clickodds.errors import InputError
from clickodds.inference.predictor import Predictor
from clickodds.schema.fields import Schema
from clickodds_training.config.label_times import LabelTimeOptions
from clickodds_training.evaluation.scoring import get_model_roles
from clickodds_training.io import label_times as timing
from clickodds_training.io.data_source import ArrowTable, LogError
from clickodds_training.io.log_reader import LogReader
from clickodds_training.io.normalization import ColumnRole
from clickodds_training.io.times import read_times
from clickodds_training.statistics.additive_model import list_scalar_slots
from clickodds_training.statistics.delays import MAX_POSITIVES, ObservedDelays, fit_delay_model

_CHUNK_SIZE = 1 << 17


class MaturityCorrector:
    """Uses the model's delays, or fits them on this log if the model has none.

    A log without a label's time column has final labels, unless `--as-of` is given.

    Attributes:
        roles: The columns that `add_batch` reads. Empty if there is nothing to correct.
    """

    def __init__(
        self,
        predictor: Predictor,
        log: LogReader,
        options: LabelTimeOptions,
        label_columns: Mapping[str, str],
    ) -> None:
        """`label_columns` maps the evaluated targets to their columns."""
        manifest, self._options = predictor.manifest, options
        self._reading, self._funnel = manifest.reading, manifest.funnel
        self._encoder, self._labels = predictor.scorer.encoder, list(label_columns)
        aliases = {column: label for label, column in label_columns.items()}
        named = {aliases.get(name, name): column for name, column in options.label_time.items()}
        self._columns = timing.resolve_label_time_columns(log, named, self._labels)
        self._models: dict[int, DelayModel] = {}
        for target, label in enumerate(self._labels):
            if model := self._reading.delays.get(label):
                if log.has_column(model.column):
                    self._columns.setdefault(target, log.require_column(model.column))
                if target in self._columns or options.as_of:
                    self._models[target] = model
        self._window = options.label_window.total_seconds() if options.label_window else None
        for model in self._models.values():
            if self._window not in (None, model.window):
                raise InputError(
                    "--label-window must be the window that the model was trained with"
                )
            self._window = model.window
        self.roles: dict[str, ColumnRole] = {}
        self.summary: dict[str, Any] = {}
        if not (self._columns or self._models):
            if options.label_window or options.as_of:
                raise InputError("--label-window and --as-of need --label-time LABEL=COLUMN")
            return
        if not self._reading.time:
            raise InputError("--label-time needs a model that was trained with a time column")
        time_columns = filter(None, (self._reading.time, self._reading.time_of_day))
        for column in (*time_columns, *self._columns.values()):
            log.require_column(column, "needed to find immature rows")
            self.roles[column] = "time"
        self._log_name, self._inputs = log.name, get_model_roles(manifest, log)
        self.roles = self._inputs | self.roles
        names = list(list_scalar_slots(manifest.inputs))
        if self._columns.keys() <= self._models.keys():
            used = {each.field for model in self._models.values() for each in model.effects}
            names = [name for name in names if name in used] or names[:1]
        fields = [field for field in manifest.inputs.fields if field.name in names]
        self._schema = Schema(fields=tuple(fields) or manifest.inputs.fields[:1])
        self._slots = [
            i for each in self._schema.fields for i in manifest.inputs.get_slots(each.name)
        ]
        self._chunks: list[tuple[HashArray, Int64Array, Int64Array]] = []

    def add_batch(self, table: ArrowTable, labels: Float32Array) -> None:
        if not self.roles:
            return
        reading, encoder = self._reading, self._encoder
        assert reading.time is not None
        hashes = encoder.hash_batch(encoder.read_table(table.select(list(self._inputs))))[
            :, self._slots
        ]
        times = read_times(table, reading.time, reading.time_format, reading.time_of_day)
        label_times = timing.read_label_times(table, self._columns, labels, reading.time_format)
        self._chunks.append((hashes, times, label_times))

    def correct_labels(
        self, labels: Float32Array, probabilities: Float32Array
    ) -> tuple[Float32Array, Float64Array | float]:
        """Return the labels at the cutoff, and a factor for each weight, NaN after the cutoff.

        All arrays are [row_count, target_count], and per impression.
        """
        if not self.roles:
            return labels, 1.0
        hashes, times, label_times = map(np.concatenate, zip(*self._chunks, strict=True))
        self._chunks, delays = [], timing.compute_delays(times, label_times)
        for target, column in self._columns.items():
            timing.validate_delays(delays[labels[:, target] == 1, target], column)
        as_of = timing.find_latest_time(int(times.max()), times, label_times, self._window)
        if self._options.as_of:
            as_of = timing.parse_as_of(self._options.as_of, self._reading.time_format)
        cutoff = timing.LabelCutoff(as_of, self._window, self._funnel)
        labels = cutoff.censor_labels(labels, times, label_times)
        ages, maturity = timing.compute_ages(times, as_of), np.ones(labels.shape)
        if not (ages >= 0).any():
            raise LogError(f"{self._log_name}: --as-of {self._options.as_of} precedes every row")
        for target in sorted(self._columns.keys() | self._models.keys()):
            if not (model := self._models.get(target)):
                rows = np.flatnonzero((labels[:, target] == 1) & ~np.isnan(delays[:, target]))
                rows = rows[:: len(rows) // MAX_POSITIVES + 1]
                observed = ObservedDelays(
                    hashes[rows], delays[rows, target], ages[rows], np.ones(len(rows))
                )
                model = fit_delay_model(self._schema, observed, self._columns[target], cutoff)
            targets = slice(target, None if self._funnel else target + 1)
            for start in range(0, len(ages), _CHUNK_SIZE):
                chunk = slice(start, start + _CHUNK_SIZE)
                values = model.compute_maturity(self._schema, hashes[chunk], ages[chunk])
                maturity[chunk, targets] = values[:, None]
        factors = np.where(labels == 1, 1, compute_negative_weights(probabilities, maturity))
        factors[ages < 0] = np.nan
        expected = np.nan_to_num(probabilities[ages >= 0].astype(np.float64))
        pending = (expected * (1 - maturity[ages >= 0])).sum(axis=0) / expected.sum(axis=0)
        self.summary = {
            "as_of": str(np.datetime_as_string(np.datetime64(as_of, "ms"), "s", "UTC")),
            "pending_fraction": {
                label: float(fraction)
                for label, fraction in zip(self._labels, pending, strict=True)
                if fraction > 0
            },
        }
        return labels, factors
