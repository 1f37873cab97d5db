"""Checks that a version can replace the live one without a change to the service's clients."""

from clickodds.artifacts.manifest import Manifest
from clickodds.errors import ConflictError
from clickodds.schema.openrtb.default_mapping import DEFAULT_MAPPING

_MAX_LISTED_COLUMNS = 10


class IncompatibleVersionError(ConflictError):
    """The version's probabilities would have another meaning, or lack some of their inputs."""


def _list_added_inputs(live: Manifest, candidate: Manifest) -> list[str]:
    """Return the columns that requests must add. Lookup tables and bid requests supply others."""
    supplied = set(live.inputs.columns).difference(live.inputs.optional_columns)
    supplied.update(candidate.inputs.optional_columns)
    if "OpenRTB" in live.reading.layouts and candidate.inputs.openrtb:
        supplied.update(DEFAULT_MAPPING.columns)
    return [column for column in candidate.inputs.columns if column not in supplied]


def _find_incompatibility(live: Manifest, candidate: Manifest, is_canary: bool) -> str | None:
    # A request that names a target which the canary lacks is routed to the live version.
    if candidate.label != live.label or (not is_canary and {*candidate.labels} != {*live.labels}):
        return f"it predicts {', '.join(candidate.labels)} instead of {', '.join(live.labels)}"
    if live.inputs.openrtb and not candidate.inputs.openrtb:
        return "it has no OpenRTB mapping"
    if columns := _list_added_inputs(live, candidate):
        names = ", ".join(columns[:_MAX_LISTED_COLUMNS])
        ellipsis = ", ..." if len(columns) > _MAX_LISTED_COLUMNS else ""
        return f"it requires inputs that the live version does not ({names}{ellipsis})"
    return None


def check_compatibility(live: Manifest, candidate: Manifest, *, is_canary: bool = False) -> None:
    """Raise IncompatibleVersionError unless `candidate` can serve the requests of `live`."""
    if reason := _find_incompatibility(live, candidate, is_canary):
        route = "canary" if is_canary else "reload"
        raise IncompatibleVersionError(
            f"version {candidate.version} is incompatible with the live version {live.version}: "
            f'{reason}; once the clients are updated, POST /admin/{route} with "force": true'
            + ("" if is_canary else ", or run `clickodds publish --activate --force`")
        )
