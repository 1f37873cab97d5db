"""The negative sampling rate of an evaluated log.

It is never inferred from the click rate, because a shift in that rate is indistinguishable from
downsampling, and is exactly what an evaluation must reveal.
"""

from clickodds.artifacts.bundle import compute_checksum
from clickodds.artifacts.manifest import DataSummary
from clickodds.errors import InputError
from clickodds_training.io.log_reader import LogReader


def resolve_negative_rate(
    stated_rate: float | None,
    training: DataSummary,
    log: LogReader,
    option: str = "--negative-rate",
) -> tuple[float, str]:
    """Return the rate of `log` and the reason for it, or raise an error that names `option`."""
    if stated_rate is not None:
        return stated_rate, "as given"
    if training.negative_rate == 1:
        return 1.0, "as in the training log"
    known_files = training.downsampled_files
    known_sizes = {checksum.size for checksum in known_files}
    if log.files and all(
        path.stat().st_size in known_sizes and compute_checksum(path) in known_files
        for path in log.files
    ):
        return training.negative_rate, "it is the training log"
    raise InputError(
        f"the training log kept {training.negative_rate:g} of its non-clicks, and the sampling "
        f"rate of {log.name} is unknown; specify {option} (1 for no downsampling)"
    )
