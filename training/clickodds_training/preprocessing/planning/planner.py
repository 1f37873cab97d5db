"""The planning stage: one function that creates the `FeaturePlan` of any log."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from clickodds.artifacts.bundle import Bundle
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.log_reader import LogReader
from clickodds_training.preprocessing.lookup_tables import collect_lookup_tables
from clickodds_training.preprocessing.planning.feature_plan import FeaturePlan
from clickodds_training.preprocessing.planning.interactions import resolve_interaction_config
from clickodds_training.preprocessing.planning.label_times import (
    add_label_times,
    exclude_label_times,
)
from clickodds_training.preprocessing.planning.lookups import LookupPlanner
from clickodds_training.preprocessing.planning.position import add_position_field, declare_position
from clickodds_training.preprocessing.planning.schema_inference import infer_feature_plan
from clickodds_training.preprocessing.planning.warm_start import restore_feature_plan
from clickodds_training.preprocessing.profiling.sketch import ColumnProfile


@dataclass(frozen=True)
class PreprocessingInputs:
    log: LogReader
    settings: DataSettings
    previous: Bundle | None
    """The bundle to warm-start from."""
    catalog_reader: LogReader | None
    """The opened `settings.items`."""
    lookup_readers: Mapping[str, LogReader]
    """The opened `settings.lookup`, without the item catalog."""
    profiles: Mapping[str, ColumnProfile] | None = None
    """If set, types come from the whole log: these profiles, and a pass over any other column."""


def plan_features(inputs: PreprocessingInputs) -> FeaturePlan:
    """Plan the log's own columns, then add the item fields and the lookup tables' attributes."""
    log, settings, previous = inputs.log, inputs.settings, inputs.previous
    interactions = resolve_interaction_config(log, settings, previous, inputs.catalog_reader)
    previous_schema = previous.manifest.inputs if previous else None
    lookups = LookupPlanner.create(log, settings, inputs.lookup_readers, previous_schema)
    if interactions:
        settings = interactions.get_log_settings(log)
    settings = declare_position(lookups.get_log_settings(settings), log, previous_schema)
    settings = exclude_label_times(settings, log)
    if previous:
        plan = restore_feature_plan(log, settings, previous.manifest)
    else:
        plan = infer_feature_plan(log, settings, inputs.profiles)
    plan = add_label_times(plan, log, settings, previous.manifest if previous else None)
    readers = dict(inputs.lookup_readers)
    if interactions:
        plan = interactions.add_item_fields(plan, log)
        if interactions.catalog_reader:
            readers[interactions.item] = interactions.catalog_reader
    plan = lookups.add_attribute_fields(plan)
    if settings.position and not previous:
        plan = add_position_field(plan, log, settings.position)
    schema = plan.schema if previous else plan.schema.with_dense_numbers(settings.statistics)
    return replace(
        plan,
        schema=schema,
        lookup_tables=collect_lookup_tables(schema, log, readers, previous),
        joined_columns=tuple(name for name in schema.attribute_columns if not log.has_column(name)),
    )
