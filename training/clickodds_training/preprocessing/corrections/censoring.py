"""Applies the attribution window and the cutoff to the labels of a spilled log."""

import numpy as np

from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds.kernels.timestamps import MISSING_TIMESTAMP
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.label_times import (
    LabelCutoff,
    compute_ages,
    compute_delays,
    find_latest_time,
    parse_as_of,
    validate_delays,
)
from clickodds_training.preprocessing.encoding.spill import RowMetadata, SpilledLog
from clickodds_training.preprocessing.planning.feature_plan import FeaturePlan

MAX_MISSING_FRACTION = 0.03
"""The limit on the positives still to come in the latest rows, which calibrate the model."""
_RECENT_FRACTION, _TIME_SAMPLE_SIZE, _MIN_DELAY_COUNT = 0.15, 100_000, 5


def censor_labels(
    spilled: SpilledLog, plan: FeaturePlan, settings: DataSettings, previous: Manifest | None
) -> tuple[SpilledLog, LabelCutoff | None]:
    """Return the log as it was known at the cutoff, which is None without `--label-time`.

    Raises:
        InputError: A label has a time column that no option names, and immature rows.
    """
    if not spilled.has_label_times:
        return spilled, None
    stride, positive_chunks, time_samples = spilled.row_count // _TIME_SAMPLE_SIZE + 1, [], []
    for metadata in map(spilled.read_metadata, spilled.iterate_chunks()):
        targets = list(plan.label_times | plan.detected_label_times)
        positive_chunks.append(metadata[(metadata["labels"][:, targets] == 1).any(axis=1)])
        time_samples.append(np.append(metadata["time"][::stride], metadata["time"].max()))
    positives, times = np.concatenate(positive_chunks), np.concatenate(time_samples)
    delays = compute_delays(positives["time"], positives["label_times"])
    for target, column in plan.label_times.items():
        validate_delays(delays[positives["labels"][:, target] == 1, target], column)

    window = settings.label_window.total_seconds() if settings.label_window else None
    for stored in previous.reading.delays.values() if previous else ():
        window = stored.window
    if settings.as_of:
        as_of = parse_as_of(settings.as_of, plan.time_format)
    else:
        as_of = find_latest_time(
            int(times.max()), positives["time"], positives["label_times"], window
        )
    ages = compute_ages(times, as_of)
    if not (ages >= 0).any():
        raise InputError(f"--as-of {settings.as_of} precedes every impression")
    recent_ages = ages[
        (ages >= 0) & (ages <= np.quantile(ages[ages >= 0], _RECENT_FRACTION, method="lower"))
    ]
    for target, column in plan.detected_label_times.items():
        known = np.sort(delays[~np.isnan(delays[:, target]), target])
        if len(known) >= _MIN_DELAY_COUNT:
            missing_fraction = 1 - np.searchsorted(known, recent_ages, "right").mean() / len(known)
            if missing_fraction > MAX_MISSING_FRACTION:
                raise _create_immature_error(plan.labels[target], column, missing_fraction)
    if not plan.label_times:
        return spilled, None
    cutoff = LabelCutoff(as_of, window, plan.funnel)

    def censor_chunk(chunk: slice) -> RowMetadata:
        metadata = spilled.read_metadata(chunk)
        for target in plan.detected_label_times:
            metadata["label_times"][:, target] = MISSING_TIMESTAMP
        metadata["labels"] = cutoff.censor_labels(
            metadata["labels"], metadata["time"], metadata["label_times"]
        )
        metadata["label"] = metadata["labels"][:, 0] == 1
        for name in ("weight", "log_weight", "count"):
            metadata[name][metadata["time"] > as_of] = 0
        metadata["time"] = np.minimum(metadata["time"], as_of)
        return metadata

    return spilled.replace_metadata(map(censor_chunk, spilled.iterate_chunks())), cutoff


def _create_immature_error(label: str, column: str, missing_fraction: float) -> InputError:
    return InputError(
        f"{column!r} looks like the time of the label {label!r}, and by its delays the latest rows "
        f"still lack {missing_fraction:.0%} or more of their positives, so the model would predict "
        f"too low. Add --label-time {label}={column}, with --label-window if there is an "
        f"attribution window. If the labels are final, add --ignore {column}"
    )


def restore_immature_rows(
    marked: SpilledLog, unmarked: SpilledLog, previous: Manifest
) -> SpilledLog:
    """Train again on the learned rows that were immature, for what has happened to them since.

    Args:
        marked: The rows of `unmarked`, with the weight 0 where the parent has learned them.
    """
    models = previous.reading.delays.values()
    if not (models and marked.has_new_rows):
        return marked
    earliest_time = min(model.as_of - 1000 * model.edges[-1] for model in models)

    def restore_chunk(chunk: slice) -> RowMetadata:
        metadata, original = marked.read_metadata(chunk), unmarked.read_metadata(chunk)
        mask = metadata["learned"] & (metadata["time"] > earliest_time)
        metadata["revisited"], metadata["learned"] = mask, metadata["learned"] & ~mask
        for name in ("weight", "count"):
            metadata[name][mask] = original[name][mask]
        return metadata

    return marked.replace_metadata(map(restore_chunk, marked.iterate_chunks()))
