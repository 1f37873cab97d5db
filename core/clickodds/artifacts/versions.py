"""Version names, and the model directory, which has one subdirectory per version.

A delta version's name starts with the name of its origin, the trained version that it descends
from. It therefore sorts after its origin and before any version that was trained later.
"""

import hashlib
import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from clickodds.errors import NotFoundError

MANIFEST_FILE = "manifest.json"
VERSION_PATTERN = r"^[0-9]{8}-[0-9]{6}-[0-9]{3}-[0-9a-f]{8}(-d[0-9]{9}-[0-9a-f]{8})?$"
_ORIGIN_LENGTH = len("20270102-140512-345-ab12cd34")


def compute_version_name(manifest: dict[str, Any]) -> str:
    """Join the creation time, so that names sort chronologically, and the manifest's digest."""
    content = {key: value for key, value in manifest.items() if key != "version"}
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    if delta := manifest.get("delta"):
        return f"{get_origin(delta['parent'])}-d{delta['sequence']:09}-{digest[:8]}"
    created = datetime.fromisoformat(manifest["created"])
    return f"{created:%Y%m%d-%H%M%S}-{created.microsecond // 1000:03}-{digest[:8]}"


def get_origin(version: str) -> str:
    """Return the trained version that `version` descends from, which may be itself."""
    return version[:_ORIGIN_LENGTH]


def get_sequence(version: str) -> int:
    """Return the number of a delta version among those of its origin, or 0 for a trained one."""
    return int(version[_ORIGIN_LENGTH + 2 : -9] or 0)


def get_next_sequence(parent: str, versions: list[str]) -> int:
    """After a rollback, the sequence continues after the abandoned versions."""
    related_versions = [each for each in versions if get_origin(each) == get_origin(parent)]
    return get_sequence(max([parent, *related_versions])) + 1


def is_delta_version(version: str) -> bool:
    return len(version) > _ORIGIN_LENGTH


def get_metrics_label(version: str) -> str:
    """All delta versions of one origin share a label, which bounds the number of time series."""
    return f"{get_origin(version)}+deltas" if is_delta_version(version) else version


def is_version_name(name: str) -> bool:
    return re.fullmatch(VERSION_PATTERN, name) is not None


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST_FILE).is_file() or (is_version_name(path.name) and path.is_dir())


def list_versions(model_directory: Path) -> list[str]:
    """List version names, oldest first."""
    return sorted(path.name for path in model_directory.glob("*") if is_version_name(path.name))


def find_bundle(path: Path) -> Path:
    """Return `path` if it is a bundle, and otherwise the latest version in that directory."""
    if is_bundle(path):
        return path
    if path.is_file():
        raise NotFoundError(f"{path} is a file; expected a model directory")
    versions = list_versions(path)
    if not versions:
        raise NotFoundError(f"{path} holds no model; train one with `clickodds train --out {path}`")
    return path / versions[-1]
