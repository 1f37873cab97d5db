"""From a spilled log to its split: learned rows are excluded, and grouped rows are expanded."""

from dataclasses import dataclass

import numpy as np

from clickodds.arrays import Float64Array, Int64Array
from clickodds.artifacts.bundle import Bundle
from clickodds_training.data.learned_rows import LearnedRows
from clickodds_training.io.weights import WeightUnits
from clickodds_training.preprocessing.corrections.censoring import restore_immature_rows
from clickodds_training.preprocessing.encoding.spill import SpilledLog
from clickodds_training.preprocessing.encoding.split import MIN_ROWS, MIN_ROWS_PER_CLASS, Splitter
from clickodds_training.preprocessing.observations.expansion import (
    expand_weighted_rows,
    find_weight_units,
)
from clickodds_training.preprocessing.observations.overlap import mark_learned_rows
from clickodds_training.preprocessing.observations.recorder import LearnedRowRecorder
from clickodds_training.preprocessing.observations.stored_samples import mark_sampled_range
from clickodds_training.preprocessing.planning.feature_plan import FeaturePlan
from clickodds_training.preprocessing.planning.planner import PreprocessingInputs


@dataclass(frozen=True)
class Observations:
    spilled: SpilledLog
    recorder: LearnedRowRecorder
    weight_units: WeightUnits
    notes: list[str]

    def count_impressions(self, splitter: Splitter) -> Int64Array:
        """Like `Splitter.count_classes`, but a row with an integer weight counts that often."""
        return splitter.count_classes(
            lambda rows: self.weight_units.count_impressions(rows["weight"])
        )


def select_observations(
    inputs: PreprocessingInputs, plan: FeaturePlan, spilled: SpilledLog
) -> Observations:
    notes: list[str] = []
    record = LearnedRows.load(inputs.previous.path) if inputs.previous else None
    units = find_weight_units(spilled) if plan.weight else WeightUnits()
    if record and inputs.previous:
        marked, notes = _exclude_learned_rows(spilled, plan, record, units)
        spilled = restore_immature_rows(marked, spilled, inputs.previous.manifest)
    elif inputs.previous:
        spilled, notes = _mark_unrecorded_rows(spilled, plan, inputs.previous, units)
    if plan.weight and not plan.schema.feed:  # A row of an interaction log is one history event.
        spilled = expand_weighted_rows(spilled, units, inputs.settings)
    return Observations(spilled, LearnedRowRecorder(record, plan.time), units, notes)


def _count_new_rows(marked: SpilledLog, units: WeightUnits) -> tuple[Float64Array, int]:
    """Return the new observations of each class, and the number of learned rows."""
    new_counts, learned_count = np.zeros(2), 0
    for chunk in marked.iterate_chunks():
        metadata = marked.read_metadata(chunk)
        counts = units.count_observations(metadata["label"], metadata["weight"])
        new_counts += np.bincount(metadata["label"] > 0, counts * ~metadata["learned"], 2)
        learned_count += int(np.count_nonzero(metadata["learned"]))
    return new_counts, learned_count


def _can_validate(new_counts: Float64Array) -> bool:
    return bool(new_counts.sum() >= MIN_ROWS and new_counts.min() >= MIN_ROWS_PER_CLASS)


def _mark_unrecorded_rows(
    spilled: SpilledLog, plan: FeaturePlan, previous: Bundle, units: WeightUnits
) -> tuple[SpilledLog, list[str]]:
    """The marked range is approximate, so its rows are still trained on."""
    marked = mark_sampled_range(spilled, plan, previous)
    new_counts, learned_count = _count_new_rows(marked, units)
    if learned_count and _can_validate(new_counts):
        return marked, [
            f"{learned_count:,} rows repeat the parent's log, and are not validated on."
        ]
    return spilled, [
        f"Version {previous.manifest.version} has no record of its training rows. "
        "If this log repeats them, the validation metrics are optimistic."
    ]


def _exclude_learned_rows(
    spilled: SpilledLog, plan: FeaturePlan, record: LearnedRows, units: WeightUnits
) -> tuple[SpilledLog, list[str]]:
    marked = mark_learned_rows(spilled, plan, record)
    new_counts, learned_count = _count_new_rows(marked, units)
    if not learned_count:
        return marked, []
    if _can_validate(new_counts):
        return marked, [f"Excluded {learned_count:,} rows that the parent version has learned."]
    note = (
        f"Too few rows are new to the parent version ({new_counts.sum():,.0f}, with "
        f"{new_counts[1]:,.0f} clicks), so this version has the parent's weights and metrics."
    )
    return spilled.mark_all_learned(), [note]
