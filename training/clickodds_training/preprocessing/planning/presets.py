"""Column specs for the public CTR datasets iPinYou, Criteo and Avazu."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from clickodds.schema.fields import Field
from clickodds.schema.openrtb.default_mapping import DEFAULT_MAPPING
from clickodds.schema.openrtb.mapping import RequestMapping
from clickodds_training.io.data_source import ColumnSpec, find_column
from clickodds_training.io.formats.criteo import CATEGORICAL_COLUMNS, COUNT_COLUMNS
from clickodds_training.preprocessing.profiling.column_types import ROW_ID_REASON

POST_BID_REASON = "is not available at bid time"


@dataclass(frozen=True)
class Preset:
    signature: tuple[str, ...]
    """The preset applies to a log that has all of these columns."""
    column_specs: Mapping[str, ColumnSpec]
    openrtb: RequestMapping | None = None


def _mark_categorical(*names: str) -> dict[str, ColumnSpec]:
    return {name: Field(name=name) for name in names}


# Real requests do not use iPinYou's region, city and exchange codes, or its hashed domains.
_IPINYOU_MAPPING = RequestMapping(utc_offset=8).with_default_columns(
    {
        "weekday": "@weekday",
        "hour": "@hour",
        "useragent": DEFAULT_MAPPING.columns["user_agent"],
        "IP": DEFAULT_MAPPING.columns["ip"],
        # In the log, a missing value marks a traffic segment, so use an unseen value instead.
        **dict.fromkeys(("adexchange", "domain"), "=unknown"),
        "slotid": DEFAULT_MAPPING.columns["tag_id"],
        "slotwidth": DEFAULT_MAPPING.columns["width"],
        "slotheight": DEFAULT_MAPPING.columns["height"],
        # The log has 1 for above the fold, 2 for below it, and 0 for unknown.
        "slotvisibility": {
            "paths": ["imp.banner.pos", "imp.video.pos", "=0"],
            "values": {2: 0, 3: 2, 4: 1, 5: 2, 6: 0, 7: 1},
        },
        "slotprice": {"paths": ["imp.bidfloor", "=0"], "scale": 100},  # In cents.
    }
)
# The 16 fields of Zhang, Du and Wang (2016).
_IPINYOU = Preset(
    ("adexchange", "slotid", "slotvisibility", "slotformat", "slotprice"),
    {
        **_mark_categorical("weekday", "hour"),
        "useragent": Field(name="useragent", derive="system_browser"),
        "IP": Field(name="IP", derive="network"),
        **_mark_categorical("region", "city", "adexchange", "domain", "slotid", "slotwidth"),
        **_mark_categorical("slotheight", "slotvisibility", "slotformat", "creative", "advertiser"),
        "slotprice": Field(name="slotprice", kind="number", edges=(0, 10, 50, 100)),
        **dict.fromkeys(("bidid", "userid", "ipinyouid"), ROW_ID_REASON),
        **dict.fromkeys(("payprice", "bidprice", "nclick", "nconversation"), POST_BID_REASON),
        **dict.fromkeys(("url", "urlid", "keypage"), "is not among the paper's 16 fields"),
        "timestamp": "is a raw timestamp; weekday and hour are used instead",
        "logtype": "encodes the label",
        "usertag": "leaks the label: some tags were assigned after the click",
    },
    _IPINYOU_MAPPING,
)
_CRITEO = Preset(
    (*COUNT_COLUMNS, *CATEGORICAL_COLUMNS),
    {
        **{name: Field(name=name, kind="number") for name in COUNT_COLUMNS},
        **_mark_categorical(*CATEGORICAL_COLUMNS),
    },
)
# `hour` has no spec: inference decides whether it is YYMMDDHH or the hour of the day.
_AVAZU = Preset(
    ("hour", "C1", "banner_pos", "site_id", "app_id", "C14"),
    {
        "id": ROW_ID_REASON,
        **_mark_categorical(
            "C1", "banner_pos", "site_id", "site_domain", "site_category", "app_id"
        ),
        **_mark_categorical("app_domain", "app_category", "device_id", "device_ip", "device_model"),
        **_mark_categorical("device_type", "device_conn_type", *(f"C{n}" for n in range(14, 22))),
    },
)
PRESETS = {"ipinyou": _IPINYOU, "criteo": _CRITEO, "avazu": _AVAZU, "none": Preset((), {})}


def detect_preset(columns: Sequence[str]) -> str:
    """Return the first preset whose signature matches. "none" matches any log."""
    return next(
        name
        for name, preset in PRESETS.items()
        if all(find_column(column, columns) for column in preset.signature)
    )
