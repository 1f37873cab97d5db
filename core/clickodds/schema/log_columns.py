"""The columns that scoring adds. Training never uses those of the prediction log as features."""

from collections.abc import Sequence

REQUEST_ID = "request_id"
"""The column that identifies a scored row in its outcome."""
LOGGED_ID = "clickodds_id"
LOGGED_TIME = "clickodds_time"
LOGGED_VERSION = "clickodds_version"
LOGGED_PROBABILITY = "clickodds_probability"
LOGGED_COLUMNS = (LOGGED_ID, LOGGED_TIME, LOGGED_VERSION, LOGGED_PROBABILITY)
# The join adds the next three.
LOGGED_SEQUENCE = "clickodds_sequence"
LOGGED_SHOWN_TIME = "clickodds_shown_time"
LOGGED_STAGE = "clickodds_stage"
_LABEL_TIME_PREFIX = "clickodds_label_time_"


def is_logged_column(name: str) -> bool:
    names = (*LOGGED_COLUMNS, LOGGED_SEQUENCE, LOGGED_SHOWN_TIME, LOGGED_STAGE)
    return name in names or name.startswith((f"{LOGGED_PROBABILITY}_", _LABEL_TIME_PREFIX))


def get_label_time_column(label: str) -> str:
    """Return the joined rows' column with the time at which `label` became positive."""
    return _LABEL_TIME_PREFIX + label


def get_probability_columns(labels: Sequence[str], prefix: str = "probability") -> list[str]:
    """Return `prefix` for the primary target and, with several targets, PREFIX_LABEL for each."""
    return [prefix, *(f"{prefix}_{label}" for label in labels if len(labels) > 1)]
