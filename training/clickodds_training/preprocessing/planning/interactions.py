"""Extends a plan for a user-item interaction log.

The fields are ordered: the log's own columns, then the item id, then the catalog's columns.
"""

from dataclasses import dataclass, replace

from clickodds.artifacts.bundle import Bundle
from clickodds.errors import InputError
from clickodds.schema.fields import InteractionSchema, Schema
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.data_source import find_column
from clickodds_training.io.log_reader import LogReader
from clickodds_training.preprocessing.planning.attributes import (
    AttributePlan,
    infer_attribute_plan,
    remove_attribute_options,
    restore_attribute_plan,
)
from clickodds_training.preprocessing.planning.feature_plan import (
    FeaturePlan,
    create_conflict_error,
)


@dataclass(frozen=True)
class InteractionConfig:
    """The validated user, item and catalog options."""

    user: str
    item: str
    settings: DataSettings
    previous: Bundle | None
    catalog_reader: LogReader | None

    def get_log_settings(self, log: LogReader) -> DataSettings:
        """Return the settings for the log's own columns, without catalog-only column names."""
        if self.previous:
            catalog_columns = self.previous.manifest.inputs.required_interaction_schema.item_columns
        else:
            catalog_columns = self.catalog_reader.columns if self.catalog_reader else ()
        settings = remove_attribute_options(self.settings, log, catalog_columns)
        id_columns = () if self.previous else (self.user, self.item)
        return settings.model_copy(update={"categorical": (*settings.categorical, *id_columns)})

    def add_item_fields(self, plan: FeaturePlan, log: LogReader) -> FeaturePlan:
        """Return `plan` with the item fields and the interaction schema."""
        if self.previous:
            interaction_schema = self.previous.manifest.inputs.required_interaction_schema
            item_plan = restore_attribute_plan(self.previous.manifest.inputs, self.item)
            return _merge_plans(plan, item_plan, interaction_schema)
        if plan.time is None:
            raise InputError("an interaction log needs a time column; specify it with --time")
        feedback = [log.require_column(name) for name in self.settings.feedback or plan.labels]
        # A catalog column with one of these names must not replace the log's column.
        reserved_columns = [self.user, plan.time, *plan.labels, *feedback]
        reserved_columns += [plan.weight] if plan.weight else []
        item_plan = AttributePlan()
        if self.catalog_reader:
            item_plan = infer_attribute_plan(
                self.catalog_reader, self.item, self.settings, reserved_columns, has_titles=True
            )
        interaction_schema = InteractionSchema(
            user=self.user,
            item=self.item,
            time=plan.time,
            time_format=plan.time_format,
            feedback=tuple(dict.fromkeys(feedback)),
            item_columns=item_plan.columns,
        )
        reasons = plan.reasons | {self.user: "user id", self.item: "item id"}
        return _merge_plans(replace(plan, reasons=reasons), item_plan, interaction_schema)


def resolve_interaction_config(
    log: LogReader,
    settings: DataSettings,
    previous: Bundle | None,
    catalog_reader: LogReader | None,
) -> InteractionConfig | None:
    """Return None if neither `settings` nor `previous` has user and item columns."""
    if previous and (stored := previous.manifest.inputs.feed):
        for option in ("user", "item", "feedback"):
            if getattr(settings, option) and getattr(settings, option) != getattr(stored, option):
                raise InputError(f"a warm start cannot change --{option}")
        return InteractionConfig(stored.user, stored.item, settings, previous, catalog_reader)
    if not (settings.user or settings.item or catalog_reader):
        return None
    if previous:
        raise InputError("a warm start cannot add --user, --item or --items to a model")
    if not (settings.user and settings.item):
        raise InputError(
            "--user and --item must be set together, and --items requires both; "
            "without them, use --lookup COLUMN=FILE"
        )
    user = log.require_column(settings.user, "specified by --user")
    item = log.require_column(settings.item, "specified by --item")
    if user == item:
        raise create_conflict_error(user)
    return InteractionConfig(user, item, settings, None, catalog_reader)


def _merge_plans(
    plan: FeaturePlan, item_plan: AttributePlan, interaction_schema: InteractionSchema
) -> FeaturePlan:
    item, time = interaction_schema.item, interaction_schema.time
    item_columns = (item, *item_plan.columns)
    item_field = next(field for field in plan.schema.fields if find_column(field.name, [item]))
    # Weekday and hour are dropped, so that a request without a time gets the same score.
    log_fields = [
        field
        for field in plan.schema.fields
        if not find_column(field.column, (*item_columns, time))
    ]
    excluded = item_plan.excluded_columns | plan.schema.left_out | {time: "orders the events"}
    schema = Schema(
        fields=(*log_fields, item_field, *item_plan.fields),
        left_out={name: reason for name, reason in excluded.items() if name not in item_columns},
        openrtb=plan.schema.openrtb,
        feed=interaction_schema,
    )
    return replace(
        plan,
        schema=schema,
        reasons=plan.reasons | item_plan.reasons,
        unfitted_indices=plan.find_unfitted_indices(log_fields),
        pinned_columns=plan.pinned_columns | {*item_columns},
    )
