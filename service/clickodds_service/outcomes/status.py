"""The join's counters and live quality, which it publishes for every replica to report."""

from collections.abc import Iterator

import pydantic

from clickodds_service.observability.counters import Series, build_series

JOIN_RESULTS = ("joined", "duplicate", "unmatched", "ambiguous")
"""What became of an accepted outcome."""
RELEASE_RESULTS = ("shown", "positive", "late_positive", "mature", "closed_early")


class CalibrationBin(pydantic.BaseModel):
    rows: int
    predicted: float
    observed: float


class TargetQuality(pydantic.BaseModel):
    """Measured on the probabilities that were served, for rows whose label window has closed."""

    version: str
    target: str
    rows: int
    positives: int
    predicted_positives: float
    log_loss: float
    auc: float | None = pydantic.Field(description="Null without both classes.")
    predicted_over_observed: float | None = pydantic.Field(description="Null without a positive.")
    calibration: list[CalibrationBin] = pydantic.Field(description="By decile of the probability.")


class JoinStatus(pydantic.BaseModel):
    """Covers all replicas that share the store."""

    outcomes: dict[str, int] = pydantic.Field({}, description="Accepted outcomes, by result.")
    rows: dict[str, int] = pydantic.Field({}, description="Joined rows, by stage.")
    waiting_outcomes: int = pydantic.Field(0, description="Those whose row has not arrived.")
    backlog_seconds: float = pydantic.Field(0, description="The oldest unprocessed outcome's age.")
    quality: list[TargetQuality] = []


def build_join_series(model_name: str, status: JoinStatus) -> Iterator[tuple[Series, float]]:
    for result, count in status.outcomes.items():
        yield build_series("outcomes_total", model=model_name, result=result), count
    for stage, count in status.rows.items():
        yield build_series("joined_rows_total", model=model_name, stage=stage), count
    yield build_series("waiting_outcomes", model=model_name), status.waiting_outcomes
    yield build_series("outcome_backlog_seconds", model=model_name), status.backlog_seconds
    for quality in status.quality:
        labels = {"model": model_name, "version": quality.version, "target": quality.target}
        for name, value in quality:
            if isinstance(value, int | float):
                yield build_series(f"live_{name}", **labels), value
        for index, calibration_bin in enumerate(quality.calibration, 1):
            for name in ("predicted", "observed"):
                series = build_series(f"live_calibration_{name}", **labels, bin=index)
                yield series, getattr(calibration_bin, name)
