"""The label columns and the row weights with which each target is evaluated."""

import numpy as np

from clickodds.arrays import Float32Array
from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds_training.config.data_settings import parse_name_list


def resolve_label_columns(manifest: Manifest, label_option: str | None) -> dict[str, str]:
    """Map each target's label to its column. `label_option` renames the first ones, in order."""
    if not manifest.targets:
        return {manifest.label: label_option or manifest.label}
    labels, names = manifest.labels, tuple(parse_name_list(label_option) or ())
    columns = (*names, *labels[len(names) :])
    if len(columns) > len(labels) or any(
        column != label and (column in labels or columns.count(column) > 1)
        for label, column in zip(labels, columns, strict=True)
    ):
        raise InputError(
            f"--label must list the columns of the targets {', '.join(labels)} in that order, got "
            f"{label_option!r}; every target is evaluated without the option"
        )
    return dict(zip(labels, columns, strict=True))


def compute_target_weights(
    labels: Float32Array, weights: Float32Array, funnel: bool
) -> Float32Array:
    """Return [row_count, target_count] weights, which are NaN where a row is to be excluded.

    In a funnel, a label can be unknown only after a positive. Excluding just those rows would
    lower the observed rate, so the labeled rows of that stage take over their weight.
    """
    target_weights = np.repeat(weights[:, None], labels.shape[1], axis=1)
    for stage in range(labels.shape[1]):
        stage_weights, is_unknown = target_weights[:, stage], np.isnan(labels[:, stage])
        if funnel and stage:
            stage_weights[:] = target_weights[:, stage - 1]
            is_reached = labels[:, stage - 1] == 1
            known_weight = stage_weights[is_reached & ~is_unknown].sum(dtype=float)
            reached_weight = stage_weights[is_reached].sum(dtype=float)
            if known_weight > 0:
                stage_weights[is_reached] *= reached_weight / known_weight
            elif reached_weight != 0:
                stage_weights[:] = np.nan
        stage_weights[is_unknown] = np.nan
    return target_weights
