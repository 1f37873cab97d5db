"""Service settings. Each field is also read from the environment variable CLICKODDS_<NAME>."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from clickodds.errors import InputError

MEBIBYTE = 2**20


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CLICKODDS_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    models: list[str] = []
    """Each entry is DIRECTORY or NAME=DIRECTORY."""
    redis: SecretStr | None = None
    names: list[str] = []
    """Published models to serve. If `models` and `names` are both empty, all are served."""
    redis_seconds: PositiveFloat = 0.2
    """The timeout of a Redis call made by a request."""
    cache_bytes: PositiveInt = 128 * MEBIBYTE
    """The row cache capacity per published version, shared by a replica's workers."""
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=1, le=65535)
    workers: PositiveInt | None = None
    admin_token: SecretStr | None = None
    ingest_token: SecretStr | None = None
    """Authorizes sending events and outcomes, and no admin route."""
    follow: bool = False
    """Automatic reload: activate each new version as soon as it appears."""
    state_dir: Path | None = None
    """The directory for rollout state and histories. Defaults to the model directory."""
    runtime_dir: Path | None = None
    """The parent of this replica's runtime directory. Defaults to the temporary directory."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    shortcut: bool = True
    """Enable the HTTP fast path, which bypasses ASGI for simple scoring requests."""

    max_body_bytes: PositiveInt = 32 * MEBIBYTE
    max_rows: PositiveInt = 100_000
    # The next three limits apply per worker.
    max_pending_bytes: PositiveInt = 128 * MEBIBYTE
    max_pending_requests: PositiveInt = 1024
    max_connections: PositiveInt = 4096

    read_seconds: PositiveFloat = 10
    """The timeout for receiving one request."""
    idle_seconds: PositiveInt = 75
    """The keep-alive timeout. It exceeds the 60 s of common load balancers, so they close first."""
    drain_seconds: int = Field(default=0, ge=0)
    """How long to keep accepting connections after SIGTERM."""
    reload_seconds: PositiveFloat = 120
    """The timeout for all workers to apply a rollout update."""

    history_events: PositiveInt = 500
    """Events retained per user. It exceeds what a model reads, to serve earlier timestamps."""
    history_days: float = Field(default=90, gt=0, le=36_500)
    """The TTL of a user's history, from its last write."""

    prediction_log: Path | None = None
    """The directory for a sample of the scored rows. None disables the prediction log."""
    prediction_log_share: float = Field(default=0.01, gt=0, le=1)
    """The sampling rate."""
    prediction_log_id: str = "request_id"
    """The request field that is logged as the join key for labels."""
    prediction_log_extras: list[str] = []
    """Request fields to log in addition to the model's inputs."""
    prediction_log_max_bytes: int = Field(default=1024 * MEBIBYTE, ge=MEBIBYTE)
    """The size limit per model. The oldest files are deleted first."""

    outcome_wait_seconds: PositiveFloat = 600
    """How long a scored row waits for its first outcome, and an outcome for its row."""
    label_window_seconds: float = Field(default=600, ge=0, le=10**9)
    """How long a shown row waits for a positive label before it counts as negative."""
    attribution_window_seconds: float = Field(default=7 * 86_400, ge=0, le=10**9)
    """How long a shown row is retained, for late positives and to detect duplicates."""
    outcome_buffer_bytes: int = Field(default=256 * MEBIBYTE, ge=0)
    """The size limit of each of a model's three streams. 0 disables outcomes."""
    quality_window_seconds: float = Field(default=3600, ge=1, le=10**9)
    joined_log: Path | None = None
    """The directory for joined rows. Defaults to one in the state directory."""
    joined_log_max_bytes: int = Field(default=1024 * MEBIBYTE, ge=MEBIBYTE)

    learn: bool = False
    """Run a learner beside the workers."""
    update_interval_seconds: float = Field(default=5, gt=0, le=10**9)
    """The minimum time between delta versions."""
    max_learned_values: int = Field(default=1_000_000, ge=0, le=10**9)
    """The limit on table rows in addition to those of the trained version."""
    max_rate_ratio: float = Field(default=4, gt=1)
    """Learning pauses if the observed and predicted click rates differ by a larger factor."""


def dump_settings(settings: Settings) -> dict[str, Any]:
    """Return the values for a child process, including the secrets."""
    return {
        name: value.get_secret_value() if isinstance(value, SecretStr) else value
        for name, value in settings
    }


def load_settings(overrides: dict[str, Any]) -> Settings:
    """`overrides` take precedence over environment variables."""
    try:
        return Settings(**overrides)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(f"setting {first_error['loc'][0]}: {first_error['msg']}") from None
    except SettingsError as error:
        raise InputError(f"{error}; a list must be written as JSON") from None
