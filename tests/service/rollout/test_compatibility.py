import pytest

from clickodds.artifacts.manifest import DataSummary, Manifest, Target
from clickodds.schema.fields import Field, LookupSchema, Schema
from clickodds.schema.openrtb.default_mapping import DEFAULT_MAPPING
from clickodds_service.rollout.compatibility import IncompatibleVersionError, check_compatibility

LOOKUP = {"lookups": (LookupSchema(key="ad", columns=("brand",)),)}
MAPPING = {"openrtb": DEFAULT_MAPPING}


def build_manifest(columns, labels="click", **schema_options):
    schema = Schema(fields=[Field(name=name) for name in columns.split()], **schema_options)
    targets = [Target(label=label, base_rate=0.1) for label in labels.split()]
    return Manifest.model_construct(
        version="v",
        reading=DataSummary(layouts=["OpenRTB"] if schema.openrtb else []),
        inputs=schema,
        label=targets[0].label,
        targets=targets,
    )


@pytest.mark.parametrize(
    ("live", "candidate"),
    [
        (build_manifest("ad city"), build_manifest("ad")),
        (build_manifest("ad"), build_manifest("ad brand", **LOOKUP)),
        (
            build_manifest("city", **MAPPING),
            build_manifest(f"city {list(DEFAULT_MAPPING.columns)[-1]}", **MAPPING),
        ),
        (build_manifest("ad", "click like hide"), build_manifest("ad", "click hide like")),
    ],
)
def test_version_that_needs_no_client_change_is_accepted(live, candidate):
    check_compatibility(live, candidate)


@pytest.mark.parametrize(
    ("live", "candidate", "reason"),
    [
        (build_manifest("ad"), build_manifest("ad city"), r"requires inputs.*\(city\)"),
        (build_manifest("ad brand", **LOOKUP), build_manifest("ad brand"), r"\(brand\)"),
        (build_manifest("city", **MAPPING), build_manifest("city"), "no OpenRTB mapping"),
        (build_manifest("ad", "click like"), build_manifest("ad"), "click instead of click, like"),
        (build_manifest("ad", "click like"), build_manifest("ad", "like click"), "instead of"),
    ],
)
def test_version_that_would_break_clients_is_rejected(live, candidate, reason):
    with pytest.raises(IncompatibleVersionError, match=reason):
        check_compatibility(live, candidate)
