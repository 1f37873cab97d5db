"""Extends a plan with the attributes of the `--lookup` tables."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from clickodds.errors import InputError
from clickodds.schema.fields import LookupSchema, Schema
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.data_source import LogError, find_column
from clickodds_training.io.log_reader import LogReader
from clickodds_training.preprocessing.planning.attributes import (
    AttributePlan,
    infer_attribute_plan,
    remove_attribute_options,
    restore_attribute_plan,
)
from clickodds_training.preprocessing.planning.feature_plan import KINDS_BY_OPTION, FeaturePlan


@dataclass(frozen=True)
class LookupPlanner:
    log: LogReader
    readers: Mapping[str, LogReader]
    """By key, as the settings spell it."""
    attributes: dict[str, AttributePlan]
    """By key, in join order."""
    previous: Schema | None

    @classmethod
    def create(
        cls,
        log: LogReader,
        settings: DataSettings,
        readers: Mapping[str, LogReader],
        previous: Schema | None,
    ) -> Self:
        if previous:
            keys = [lookup.key for lookup in previous.lookups]
            if new_keys := [key for key in readers if not find_column(key, keys)]:
                raise InputError(f"a warm start cannot add --lookup {new_keys[0]} to a model")
            attributes = {key: restore_attribute_plan(previous, key) for key in keys}
            return cls(log, readers, attributes, previous)
        attributes = {}
        for key, reader in readers.items():
            for option in (*KINDS_BY_OPTION, "ignore"):
                if option != "categorical" and find_column(key, getattr(settings, option)):
                    raise InputError(
                        f"the --lookup key {key!r} must be categorical; remove it from --{option}"
                    )
            attributes[key] = plan = infer_attribute_plan(reader, key, settings)
            if not plan.fields:
                reasons = "".join(
                    f"; {name!r} {why}" for name, why in plan.excluded_columns.items()
                )
                raise LogError(f"{reader.name}: has no attribute columns besides {key!r}{reasons}")
        return cls(log, readers, attributes, None)

    def get_log_settings(self, settings: DataSettings) -> DataSettings:
        """Return the settings for the log's own columns, in which each key is categorical."""
        columns = [name for reader in self.readers.values() for name in reader.columns]
        if self.previous:
            # `left_out` has the table columns that an option excluded from the previous version.
            columns += [*self.previous.attribute_columns, *self.previous.left_out]
        settings = remove_attribute_options(settings, self.log, columns if self.attributes else ())
        keys = [] if self.previous else filter(self.log.has_column, self.attributes)
        return settings.model_copy(update={"categorical": (*settings.categorical, *keys)})

    def add_attribute_fields(self, plan: FeaturePlan) -> FeaturePlan:
        """Insert the attribute fields after the log's own fields, and before the item fields."""
        if not self.attributes:
            return plan
        schema, reasons = plan.schema, dict(plan.reasons)
        excluded: dict[str, str] = {}
        item_fields = schema.item_schema.fields if schema.feed else ()
        fields = list(schema.fields[: len(schema.fields) - len(item_fields)])
        roles = _list_reserved_columns(plan)
        lookups = []
        for name, attributes in self.attributes.items():
            key_fields = [
                field.name
                for field in (*fields, *item_fields)
                if field.kind == "category" and not field.derive
            ]
            if not (key := find_column(name, key_fields)):
                self.log.require_column(name, "a --lookup key")
                raise InputError(f"the --lookup key {name!r} is not a categorical feature")
            roles[key] = "a --lookup key"
            for column in attributes.columns:
                if other := find_column(column, list(roles)):
                    raise LogError(
                        f"{self.readers[name].name}: column {column!r} has the same name as "
                        f"{roles[other]}; rename it or remove it from the table"
                    )
            roles |= dict.fromkeys(attributes.columns, f"a column of the table joined on {key!r}")
            # A column that the log also has takes the table's type.
            fields = [each for each in fields if not find_column(each.column, attributes.columns)]
            fields += attributes.fields
            lookups.append(LookupSchema(key=key, columns=attributes.columns))
            reasons |= attributes.reasons
            if self.log.has_column(key):
                reasons[key] = "lookup key"
            excluded |= attributes.excluded_columns

        fields += item_fields
        columns = [field.column for field in fields]
        excluded |= schema.left_out
        left_out = {name: why for name, why in excluded.items() if not find_column(name, columns)}
        update = {"lookups": tuple(lookups), "left_out": left_out}
        schema = schema.with_fields(*fields).model_copy(update=update)
        return replace(
            plan,
            schema=schema,
            reasons={field.name: reasons[field.name] for field in fields},
            unfitted_indices=plan.find_unfitted_indices(fields),
            pinned_columns=plan.pinned_columns | {*schema.attribute_columns},
        )


def _list_reserved_columns(plan: FeaturePlan) -> dict[str, str]:
    """Describe, by name, each column that cannot also be an attribute."""
    roles = {plan.weight: "the sample weight", plan.time: "the time column"}
    if feed := plan.schema.feed:
        roles |= dict.fromkeys(feed.feedback, "a feedback column")
        roles |= dict.fromkeys(feed.item_columns, "a column of the item catalog")
        roles |= {feed.user: "the user id", feed.item: "the item id"}
    roles |= dict.fromkeys(plan.labels, "the label")
    return {name: role for name, role in roles.items() if name}
