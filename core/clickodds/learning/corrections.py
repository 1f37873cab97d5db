"""Converts raw label counts to those that a model's targets describe. Every step is linear."""

import numpy as np

from clickodds.arrays import BoolArray, Float64Array, HashArray
from clickodds.artifacts.manifest import Manifest
from clickodds.learning.events import LabelEvents, condition_increments


def list_delayed_targets(manifest: Manifest) -> BoolArray:
    """Mask the targets with a delay model and, in a funnel, the stages after them."""
    is_delayed = np.array([label in manifest.reading.delays for label in manifest.labels])
    return np.logical_or.accumulate(is_delayed) if manifest.funnel else is_delayed


def compute_maturity(
    manifest: Manifest, hashes: HashArray, ages: Float64Array
) -> Float64Array | None:
    """Return [row_count, target_count]: the fraction of positives that arrive within `ages`."""
    if not manifest.reading.delays:
        return None
    maturity = np.ones((len(hashes), len(manifest.labels)))
    for index, label in enumerate(manifest.labels):
        if model := manifest.reading.delays.get(label):
            targets = slice(index, None if manifest.funnel else index + 1)
            maturity[:, targets] = model.compute_maturity(manifest.inputs, hashes, ages)[:, None]
    return maturity


def _scale_impressions(increments: Float64Array, factors: Float64Array) -> Float64Array:
    positives = increments[:, 1]
    return np.stack([factors * increments.sum(axis=1) - positives, positives], axis=1)


def correct_per_impression(events: LabelEvents) -> Float64Array:
    """An impression counts only as much as the fraction of its positives that can be observed."""
    if events.maturity is None:
        return events.increments
    return _scale_impressions(events.increments, events.maturity)


def correct_per_stage(events: LabelEvents, funnel: bool) -> Float64Array:
    """Like `correct_per_impression`, but each stage of a funnel is given the preceding one."""
    if not funnel:
        return correct_per_impression(events)
    increments = condition_increments(events.increments)
    if events.maturity is None:
        return increments
    factors = events.maturity.copy()
    factors[:, 1:] /= np.maximum(events.maturity[:, :-1], 1e-30)
    return _scale_impressions(increments, factors)


def correct_counts(events: LabelEvents, manifest: Manifest) -> Float64Array:
    """Return the increments of the table's counts, which are at the reference position."""
    increments = correct_per_stage(events, manifest.funnel)
    if (position := manifest.reading.position) and events.dense is not None:
        return position.adjust_increments(manifest.inputs, events.dense, increments)
    return increments
