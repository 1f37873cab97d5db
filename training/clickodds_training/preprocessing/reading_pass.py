"""Reads a log with the types that its first rows suggest, and checks them against all rows."""

from dataclasses import replace
from pathlib import Path

from clickodds_training.io.data_source import LogError
from clickodds_training.preprocessing.encoding.spill import SpilledLog, spill_log
from clickodds_training.preprocessing.planning.feature_plan import FeaturePlan
from clickodds_training.preprocessing.planning.planner import PreprocessingInputs, plan_features
from clickodds_training.preprocessing.profiling.sketch import LogSketch


def plan_and_spill(inputs: PreprocessingInputs, directory: Path) -> tuple[FeaturePlan, SpilledLog]:
    """Read the log once, or again if the whole log gives other types than its first rows."""
    plan = plan_features(inputs)
    if provisional := plan.provisional_types:
        sketch = LogSketch(provisional.types)
        try:
            spilled = spill_log(inputs.log, plan, directory, sketch)
        except LogError as error:
            if error.column not in provisional.types:
                raise
            inputs = replace(inputs, profiles={})
        else:
            profiles = sketch.get_profiles()
            types = provisional.inference.infer_types(profiles)
            if types == provisional.types:
                return plan.with_reasons(types), spilled
            # A column that is empty in the first rows may hold timestamps.
            has_late_column = any(profiles[name].row_count for name in provisional.empty_columns)
            log = replace(inputs.log, has_unrepresentative_head=has_late_column)
            inputs = replace(inputs, log=log, profiles=profiles)
        plan = plan_features(inputs)
    try:
        return plan, spill_log(inputs.log, plan, directory, LogSketch(()))
    except LogError as error:
        kinds = {field.column: field.kind for field in plan.schema.fields}
        if error.column in plan.pinned_columns or kinds.get(error.column or "") != "number":
            raise
        raise LogError(f"{error}; correct the value, or list the column in --categorical") from None
