"""What a column's name suggests. A name decides only among types that the values allow."""

import re
from dataclasses import dataclass

from clickodds_training.io.data_source import to_snake_case

_ID_NAME = re.compile(r"(^|_)(ids?|uuid|guid|code|key|zip|zipcode|postcode|type|hash|sku)$")
_VERSION_NAME = re.compile(r"(^|_)(version|ver|os|osv|sdk|build|release|firmware)$")
_ENTITY_NAME = re.compile(
    r"(?<!b)(?<!pa)(?<!val)id$|(^|_)(model|visitor|customer|member|account|device|session|cookie"
    r"|user|item|ad|city|region|country|campaign|creative|advertiser|publisher|site|app|category)$"
)
# In "minutes_on_site" and "clicks_per_user", the last word is not what the column holds.
_QUALIFIER = re.compile(r"_(on|per|in|by|of|for|since|to|from|with|at)_[^_]+$")
_QUANTITY_NAME = re.compile(
    r"(price|count|amount|floor|cost|spend|income|revenue|duration|distance|score|length)s?$"
    r"|(^|_)(age|bid|num|n|cnt|total|sum|avg|mean|rate|days|hours|seconds|minutes|views|visits)(_|$)"
    r"|_(ms|millis|secs?|mins|cents|micros|usd|eur|bytes|kb|mb|km|kg|cm|pct|percent)$"
)
_DATE_NAME = re.compile(r"date|stamp|^(time|day)$")
_REGION_NAME = re.compile(r"region|country|continent|market|territory|(^|_)(geo|zone|area)(_|$)")


@dataclass(frozen=True)
class NameHints:
    is_id: bool
    """An explicit id or code, such as `ad_id`."""
    is_entity: bool
    """A name such as `city`, which usually holds ids."""
    is_version: bool
    is_quantity: bool
    is_region: bool
    is_date: bool


def get_name_hints(name: str) -> NameHints:
    name = _QUALIFIER.sub("", to_snake_case(name))
    return NameHints(
        is_id=bool(_ID_NAME.search(name)),
        is_entity=bool(_ENTITY_NAME.search(name)),
        is_version=bool(_VERSION_NAME.search(name)),
        is_quantity=bool(_QUANTITY_NAME.search(name)),
        is_date=bool(_DATE_NAME.search(name)),
        is_region=bool(_REGION_NAME.search(name)),
    )
