"""Converts a manifest of an earlier format to the current one, without changing a score."""

from clickodds.artifacts.manifest import Manifest
from clickodds.schema.example import build_example_row
from clickodds.schema.openrtb.mapping import MIN_ZERO_ID_LENGTHS


def upgrade_manifest(manifest: Manifest) -> Manifest:
    if manifest.format_version > 1:
        return manifest
    schema = manifest.inputs
    if mapping := schema.openrtb:
        feature_paths = {
            path
            for column in mapping.columns.keys() & schema.columns
            for path in mapping.columns[column].paths
        }
        if not feature_paths.isdisjoint(MIN_ZERO_ID_LENGTHS):  # The model learned the zero id.
            mapping = mapping.model_copy(update={"keep_zero_ids": True})
            schema = schema.model_copy(update={"openrtb": mapping})
    # Format 1 does not record how frequent the example's values are, so none of them is shown.
    example = build_example_row(schema, dict.fromkeys(manifest.example, ()))
    return manifest.model_copy(update={"inputs": schema, "example": example})
