"""The settings of a training run, from CLI options, keyword arguments or a TOML file."""

import os
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from clickodds.errors import InputError
from clickodds_training.config.data_settings import DataSettings, parse_name_list
from clickodds_training.config.hyperparameters import Hyperparameters
from clickodds_training.config.paper_preset import get_paper_preset

Precision = Literal["auto", "float32", "bfloat16"]
BASELINE_MODELS = ("lr", "fm")


def _convert_path_like(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class Settings(DataSettings, Hyperparameters):
    effort: float = pydantic.Field(default=1, ge=0, le=100)
    """Scales the budget of the hyperparameter search. 0 disables the search."""
    preset: Literal["paper"] | None = None
    """A named set of hyperparameters. Explicit settings override it."""
    warm_start: Annotated[Path, pydantic.BeforeValidator(_convert_path_like)] | None = None
    refit: bool = True
    """After model selection, also train on the validation rows."""
    calibrate: bool = True
    device: str = pydantic.Field(default="cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    precision: Precision = "auto"
    """The dtype of matrix products in training. Validation and serving always use float32."""
    checkpoint_seconds: float = pydantic.Field(default=2, ge=0)
    """The minimum interval between checkpoints."""
    report: bool = True
    """Write the report VERSION.html next to the new version."""
    quiet: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _disable_statistics_for_baselines(cls, values: dict[str, Any]) -> dict[str, Any]:
        is_baseline = values.get("preset") or values.get("model") in BASELINE_MODELS
        labels = parse_name_list(values.get("label"))
        has_secondary_targets = isinstance(labels, list | tuple) and len(labels) > 1
        return (
            values if has_secondary_targets or not is_baseline else {"statistics": False} | values
        )

    @classmethod
    def load(cls, config: str | os.PathLike[str] | None = None, **options: Any) -> Self:
        """Merge the TOML file `config` with `options`, which override it unless they are None.

        Raises:
            InputError: The file is not valid TOML, or a setting is unknown or invalid.
        """
        values = _read_toml(Path(config)) if config else {}
        values |= {key: value for key, value in options.items() if value is not None}
        if values.get("preset") == "paper":
            values = get_paper_preset(str(values.get("model", Hyperparameters().model))) | values
        try:
            settings = cls(**values)
        except pydantic.ValidationError as error:
            raise InputError(_format_validation_error(error)) from None
        if not settings.statistics and (settings.crosses or settings.model == "statistics"):
            raise InputError("crosses and the model 'statistics' need statistics = true")
        return settings

    def get_hyperparameter_overrides(self) -> dict[str, Any]:
        """Return the explicitly set hyperparameters, which the search must not change."""
        keys = self.model_fields_set & Hyperparameters.model_fields.keys() - {"model"}
        return {key: getattr(self, key) for key in sorted(keys)}


def _format_validation_error(error: pydantic.ValidationError) -> str:
    details = error.errors()[0]
    key = str(details["loc"][0])
    if key == "openrtb":
        key = ".".join(map(str, details["loc"]))
    if details["type"] != "extra_forbidden":
        reason = details["msg"].removeprefix("Value error, ").replace("valid tuple", "[list]")
        return f"{key} cannot be {details['input']!r}: {reason}"
    if key.startswith("openrtb."):
        return f"there is no setting {key!r}; docs/guides/openrtb.md lists them"
    if isinstance(details["input"], dict):
        return f"there is no section [{key}]; the sections are [lookup] and [openrtb]"
    if suggestions := get_close_matches(key.lower(), Settings.model_fields, n=1):
        return f"there is no setting {key!r}; did you mean {suggestions[0]!r}?"
    return f"there is no setting {key!r}; docs/reference/training-configuration.md lists them"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise InputError(f"{path} is not TOML in UTF-8; save it as UTF-8") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML: {error}") from None
    if duplicates := [key for key in content if "-" in key and key.replace("-", "_") in content]:
        raise InputError(f"{path} sets {duplicates[0]!r} twice, once with underscores")
    return {key.replace("-", "_"): value for key, value in content.items()}
