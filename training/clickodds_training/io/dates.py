"""Normalizing localized date strings to ISO 8601 for the encoder."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from clickodds_training.io.data_source import ArrowTable, DataSource, LogError, find_column
from clickodds_training.io.numbers import drop_missing

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_PATTERN = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_DATE_PATTERN = (
    r"(?i)^\s*(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
    rf"(?P<first>\d{{4}}|\d\d?|{_MONTH_PATTERN})(?:st|nd|rd|th)?(?P<separator>[-/., ]+)"
    rf"(?P<second>\d\d?|{_MONTH_PATTERN})(?:st|nd|rd|th)?[-/., ]+(?P<third>\d{{4}}|\d\d?)"
    r"(?:[T ,:]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<seconds>\d\d(?:[.,]\d+)?))?"
    r"\s*(?P<meridiem>[ap]m)?\s*(?:Z|UTC|GMT)?"
    r"(?:(?P<zone>[+-]\d\d(?::?\d\d)?)(?: \(?\w+\)?)?)?)?\s*$"
)
_ISO_PATTERN = r"^\s*\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?)?\s*$"

_FIRST, _SECOND, _THIRD = (pl.col(name) for name in ("first", "second", "third"))
_YEAR_FIRST = _FIRST.str.contains(r"^\d{4}$")
_MONTH_NAME_FIRST, _MONTH_NAME_SECOND = _FIRST.str.contains(r"^\D"), _SECOND.str.contains(r"^\D")


def drop_missing_times(values: Any) -> pl.Series:
    present = drop_missing(values)
    return present.filter((present != "NaT") & ~present.str.starts_with("0000-00-"))


def _extract_components(text: pl.Series) -> pl.DataFrame:
    return text.str.extract_groups(_DATE_PATTERN).struct.unnest()


def is_date_column(values: pl.Series) -> bool:
    """Check that over 90% are dates. Versions such as 1.2.10 and ids such as 1-2-10 are not."""
    components = _extract_components(values)
    has_long_year = _YEAR_FIRST | (_THIRD.str.len_bytes() == 4)
    is_unambiguous = (
        has_long_year | _MONTH_NAME_FIRST | _MONTH_NAME_SECOND | (pl.col("separator") == "/")
    )
    date_count: int = components.select(
        (is_unambiguous | pl.col("hour").is_not_null()).sum()
    ).item()
    return date_count > 0.9 * len(values)


def find_date_orders(values: pl.Series) -> set[str]:
    """Return the subset of {"dmy", "mdy"} that fits all values, or {"any"} if it is irrelevant."""
    components = _extract_components(values).filter(
        ~(_YEAR_FIRST | _MONTH_NAME_FIRST | _MONTH_NAME_SECOND)
    )
    if (components["separator"] == ".").all():  # Dot-separated dates are always day first.
        return {"any"}
    months = {"dmy": components["second"], "mdy": components["first"]}
    return {order for order, month in months.items() if (month.cast(pl.Int8) <= 12).all()}


def normalize_dates(values: Any, order: str) -> Any:
    """A value that is not a date is unchanged, and the encoder parses or rejects it."""
    text = pl.Series(values)
    if text.str.contains(_ISO_PATTERN).all():
        return values
    month_first = _MONTH_NAME_FIRST | (~_YEAR_FIRST & ~_MONTH_NAME_SECOND & pl.lit(order == "mdy"))
    year = pl.when(_YEAR_FIRST).then(_FIRST).otherwise(_THIRD)
    month = pl.when(month_first).then(_FIRST).otherwise(_SECOND).str.to_lowercase().str.head(3)
    day = pl.when(_YEAR_FIRST).then(_THIRD).when(month_first).then(_SECOND).otherwise(_FIRST)
    hour, meridiem = (
        pl.col("hour").cast(pl.Int8).fill_null(0),
        pl.col("meridiem").str.to_lowercase(),
    )
    hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "pm"))
    iso = pl.format(
        "{}-{}-{}T{}:{}:{}{}",
        pl.when(year.str.len_bytes() == 4).then(year).otherwise("20" + year.str.zfill(2)),
        month.replace(list(_MONTHS), [str(number) for number in range(1, 13)]).str.zfill(2),
        day.str.zfill(2),
        hour.cast(pl.String).str.zfill(2),
        pl.col("minute").fill_null("00"),
        pl.col("seconds").fill_null("00").str.replace(",", ".", literal=True),
        pl.col("zone").fill_null(""),
    )
    return _extract_components(text).select(iso).to_series().fill_null(text).to_arrow()


class DateOrderResolver:
    """Infers whether dates such as 01/02/2024 are day first, from all files of one log."""

    def __init__(self, sources: Sequence[DataSource], declared_order: str | None) -> None:
        self._sources, self._declared_order = sources, declared_order
        self.inferred_orders: dict[str, str] = {}
        """For each column in which the order matters, the order of its first unambiguous file."""

    def resolve_order(self, source: DataSource, column: str, head: ArrowTable) -> str:
        if self._declared_order:
            return self._declared_order
        head_values = drop_missing_times(head[column])
        orders = find_date_orders(head_values.unique())
        if len(orders) == 2:
            orders = self._scan_sources([source], column)
        if len(orders) == 2 and column in self.inferred_orders:
            return self.inferred_orders[column]
        if len(orders) == 2:
            orders = self._scan_sources([s for s in self._sources if s is not source], column)
        if len(orders) == 2:
            raise LogError(
                f"{source.name}, column {column!r}: {head_values[0]!r} could be day first or "
                "month first; specify --date-order dmy or mdy"
            )
        order = min(orders, default="any")  # If no order fits, the encoder rejects the value.
        if order != "any":
            self.inferred_orders.setdefault(column, order)
        return order

    @staticmethod
    def _scan_sources(sources: Sequence[DataSource], column: str) -> set[str]:
        for source in sources:
            if name := find_column(column, source.columns):
                for table, _ in source.read_chunks([name]):
                    orders = find_date_orders(drop_missing_times(table[name]).unique())
                    if len(orders) < 2 and orders != {"any"}:
                        return orders
        return {"dmy", "mdy"}
