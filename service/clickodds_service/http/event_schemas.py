"""JSON schemas of history events, whose property names depend on the model."""

from collections.abc import Collection

from clickodds.artifacts.manifest import Manifest
from clickodds_service.http.openapi import SCALAR_SCHEMA, JsonObject


def build_events_schema(manifest: Manifest, required_columns: Collection[str]) -> JsonObject:
    columns = manifest.inputs.required_interaction_schema
    names = sorted({columns.user, columns.item, columns.time, *columns.feedback})
    event_schema = {
        "type": "object",
        "properties": dict.fromkeys(names, SCALAR_SCHEMA),
        "required": sorted(required_columns),
    }
    return {"type": "array", "items": event_schema}


def build_inline_history_schema(manifest: Manifest) -> JsonObject | None:
    """Return None for a model that reads no history."""
    if not manifest.history_length:
        return None
    return build_events_schema(manifest, [manifest.inputs.required_interaction_schema.item])
