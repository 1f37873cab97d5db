"""Build OpenAPI schemas and operations that list each model's actual input columns."""

from collections.abc import Collection
from typing import Any, cast

import msgspec

from clickodds.artifacts.manifest import Manifest
from clickodds.schema.responses import ErrorResponse, Probability

JsonObject = dict[str, Any]

BEARER_SECURITY: JsonObject = {"security": [{"HTTPBearer": []}]}
SCALAR_SCHEMA: JsonObject = {"type": ["string", "number", "boolean", "null"]}


def build_json_schema(body_type: Any, /, **property_overrides: JsonObject | None) -> JsonObject:
    """Generate a self-contained JSON schema from a msgspec type.

    References are inlined, because the same type has different properties for each model.
    A `msgspec.Raw` default must be declared with `default_factory`: msgspec cannot serialize it.

    Args:
        property_overrides: Schemas that replace the properties of that name at any depth, such
            as the row schema for a `msgspec.Raw` field. None removes the property, which is
            required for a property that makes the type recursive.
    """
    (root,), components = msgspec.json.schema_components([body_type], ref_template="{name}")

    def inline_references(node: Any) -> Any:
        if isinstance(node, list):
            return [inline_references(item) for item in node]
        if not isinstance(node, dict):
            return node
        schema = components.get(node.get("$ref", ""), {}) | node
        schema.pop("$ref", None)
        properties = schema.pop("properties", None)
        schema = {keyword: inline_references(value) for keyword, value in schema.items()}
        if properties is not None:
            schema["properties"] = {
                name: property_overrides.get(name) or inline_references(value)
                for name, value in properties.items()
                if property_overrides.get(name, value) is not None
            }
        return schema

    return cast(JsonObject, inline_references(root))


def build_row_schema(manifest: Manifest) -> JsonObject:
    """Describe one input row, with a property for each column that the model reads."""
    properties: JsonObject = {}
    for field in manifest.inputs.fields:
        schema = SCALAR_SCHEMA
        if field.accepts_array:
            schema = {"anyOf": [SCALAR_SCHEMA, {"type": "array", "items": SCALAR_SCHEMA}]}
        description: str = field.kind
        if field.derive:
            description = f"source of the derived {field.derive.replace('_', ' and ')}"
        if field.column in properties:
            description = f"{properties[field.column]['description']}; {description}"
        properties[field.column] = schema | {"description": description}
    if manifest.history_length:
        properties[manifest.inputs.required_interaction_schema.time] = SCALAR_SCHEMA | {
            "description": "the history includes only events before this time (default: all events)"
        }
    return {
        "type": "object",
        "description": "An absent column is a missing value. Unknown columns are ignored.",
        "properties": properties,
    }


def build_label_schema(manifest: Manifest, value_type: Any) -> JsonObject:
    """Describe an object whose keys are labels of the model."""
    properties = dict.fromkeys(manifest.labels, build_json_schema(value_type))
    return {"type": "object", "properties": properties, "additionalProperties": False}


def build_targets_schema(
    manifest: Manifest, value_type: Any = list[Probability]
) -> JsonObject | None:
    """Describe a response's `targets`, or return None if the model has one target."""
    if not manifest.targets:
        return None
    return build_label_schema(manifest, value_type) | {"required": list(manifest.labels)}


def build_json_content(schema: JsonObject, example: Any = None) -> JsonObject:
    return {"application/json": {"schema": schema} | ({"example": example} if example else {})}


_ERROR_CONTENT = build_json_content(build_json_schema(ErrorResponse))
ERROR_RESPONSES: JsonObject = {
    "4XX": {"description": "Invalid request.", "content": _ERROR_CONTENT},
    "503": {"description": "Temporarily unavailable; retry later.", "content": _ERROR_CONTENT},
}


def build_operation(
    request_schema: JsonObject,
    request_example: Any,
    response_schema: JsonObject,
    binary_media_types: Collection[str] = (),
) -> JsonObject:
    """`binary_media_types` lists the response formats that the route supports besides JSON."""
    request_content = build_json_content(request_schema, request_example)
    binary_content: JsonObject = {name: {} for name in binary_media_types}
    content = build_json_content(response_schema) | binary_content
    return {
        "requestBody": {"required": True, "content": request_content},
        "responses": {"200": {"description": "Success.", "content": content}} | ERROR_RESPONSES,
    }
