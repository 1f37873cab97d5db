"""The mapping from bid request attributes to columns. A bundle stores its mapping."""

import re
from typing import Annotated, Any, Self

import pydantic

from clickodds.schema.base import FrozenModel
from clickodds.schema.normalization import AmbiguousNullToken

TIME_PATHS = ("@weekday", "@hour", "@time")
TIMESTAMP = "timestamp"
SHOWN_ID_KEYS = ("impid", "imp_id")
"""The keys of a logged line that may have the id of the impression that was shown."""
CANDIDATE = "candidate"
IMPRESSION_ID = "impression_id"
ID_COLUMNS = {"request_id": "id", IMPRESSION_ID: "imp.id"}
"""The columns that every mapping includes."""
WRAPPER_KEYS = ("request", "bid_request")
"""A bid request may be nested under one of these keys, next to the caller's own attributes."""
MIN_ZERO_ID_LENGTHS = {"device.ifa": 1, "user.id": 32, "user.buyeruid": 32}
"""A device that opts out of tracking sends zeros, which exchanges also copy to the user ids."""

_SEGMENT_PATTERN = r"[^.\[\]@=\s]+(\[0?\])?"
_PATH_PATTERN = rf"{_SEGMENT_PATTERN}(\.{_SEGMENT_PATTERN})*"


def _validate_path(path: str) -> str:
    if not (path in TIME_PATHS or path.startswith("=") or re.fullmatch(_PATH_PATTERN, path)):
        raise ValueError(
            f"{path!r} is not a path; expected a form such as imp.banner.w, imp.pmp.deals[0].id, "
            f"site.cat[], =TEXT or one of {', '.join(TIME_PATHS)}"
        )
    return path


def split_path(path: str) -> tuple[str, ...]:
    """Split a path into attribute names, without array subscripts."""
    return tuple(re.sub(r"\[0?\]", "", path).split("."))


MappingPath = Annotated[str, pydantic.AfterValidator(_validate_path)]


class ColumnMapping(FrozenModel):
    paths: tuple[MappingPath, ...]
    """The first path that has a value is used."""
    values: dict[str, str] = {}
    """Value replacements, for a log that uses its own codes."""
    scale: float = pydantic.Field(default=1, gt=0)
    parts: tuple[tuple[MappingPath, ...], ...] = ()
    """If set, each match of `paths` is replaced by these parts, joined with colons.

    A part is the first of its paths with a value in the object that it shares with the match.
    """

    @pydantic.model_validator(mode="after")
    def _validate_parts(self) -> Self:
        part_paths = [path for part in self.parts for path in part]
        if self.parts and (self.values or self.scale != 1 or set(TIME_PATHS) & set(part_paths)):
            raise ValueError("parts cannot be combined with values, scale or a time path")
        if not all(self.parts):
            raise ValueError("each entry of parts needs at least one path")
        return self

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, config: Any) -> Any:
        config = config if isinstance(config, dict) else {"paths": config}
        if isinstance(config.get("paths"), str):
            config = config | {"paths": [config["paths"]]}
        if isinstance(values := config.get("values"), dict):
            config = config | {"values": {str(old): str(new) for old, new in values.items()}}
        if isinstance(parts := config.get("parts"), list):
            config = config | {
                "parts": [[each] if isinstance(each, str) else each for each in parts]
            }
        return config

    @property
    def is_list(self) -> bool:
        return any("[]" in path for path in self.paths)

    @property
    def reads_request(self) -> bool:
        """False if every path is a constant or a time path."""
        return any(path[0] not in "@=" for path in self.paths)


class RequestMapping(FrozenModel):
    columns: dict[str, ColumnMapping] = {}
    time: str = pydantic.Field(default=TIMESTAMP, min_length=1)
    """The path of the request's timestamp. A live request without one uses the current time."""
    utc_offset: float = pydantic.Field(default=0, ge=-12, le=14)
    """The time zone of `@weekday` and `@hour`, in hours."""
    keep_zero_ids: bool = False
    """Read an id that is all zeros as a value. By default it is missing."""
    literal_tokens: tuple[AmbiguousNullToken, ...] = ()
    """Null tokens, such as the region NA, that count as values when a path is selected."""
    inherit: bool = True
    """Extend the default or preset mapping instead of replacing it."""

    def merge_with_base(self, base: "RequestMapping | None") -> Self:
        """Resolve inheritance from `base`. The result has `inherit` set to False."""
        if base is None or not self.inherit:
            return self.model_copy(update={"inherit": False})
        unset_names = {"time", "utc_offset", "keep_zero_ids", "literal_tokens"}
        unset_names -= self.model_fields_set
        inherited = {name: getattr(base, name) for name in unset_names}
        columns = base.columns | self.columns
        return self.model_copy(update=inherited | {"columns": columns, "inherit": False})

    def with_default_columns(self, columns: dict[str, Any]) -> Self:
        """Return a copy that also has the entries of `columns` that are not mapped yet."""
        added = {
            name: ColumnMapping.model_validate(config)
            for name, config in columns.items()
            if name not in self.columns
        }
        return self.model_copy(update={"columns": self.columns | added})
