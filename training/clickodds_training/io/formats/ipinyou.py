"""iPinYou's headerless logs: the contest's raw logs, and the output of make-ipinyou-data."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl
import pyarrow as pa

from clickodds_training.io.data_source import DataSource, LogError, TableChunk
from clickodds_training.io.delimited import DelimitedReader
from clickodds_training.io.files import InputFile

_RAW_COLUMNS = (
    *("bidid", "timestamp", "logtype", "ipinyouid", "useragent", "IP", "region", "city"),
    *("adexchange", "domain", "url", "urlid", "slotid", "slotwidth", "slotheight"),
    *("slotvisibility", "slotformat", "slotprice", "creative", "bidprice", "payprice"),
    *("keypage", "advertiser", "usertag"),
)
_DERIVED_COLUMNS = ("click", "weekday", "hour")
_OUTCOME_COLUMNS = ("nclick", "nconversation")  # Only in test logs.
_IMPRESSION_LOG_TYPE, _CLICK_LOG_TYPE = "1", "2"


def _split_first_line(file: InputFile) -> list[str]:
    return file.first_line.split("\t")


def _get_log_type(file: InputFile) -> str | None:
    """Return the `logtype` of a raw log, or None for any other file."""
    values = _split_first_line(file)
    is_raw_log = len(values) in (24, 26) and re.fullmatch(r"\d{17}", values[1])
    return values[2] if is_raw_log else None


def _find_click_logs(file: InputFile) -> tuple[Path, ...]:
    """Search the input files, and the clk.* sibling of this imp.* file."""
    sibling = file.path.with_name(re.sub("^imp", "clk", file.path.name))
    paths = dict.fromkeys(path for path in (*file.input_paths, sibling) if path.is_file())
    candidates = (InputFile(path, file.parse_options) for path in paths)
    return tuple(each.path for each in candidates if _get_log_type(each) == _CLICK_LOG_TYPE)


def _read_clicked_bid_ids(file: InputFile, click_logs: Sequence[Path]) -> pl.Series:
    files = (InputFile(path, file.parse_options) for path in click_logs)
    readers = (DelimitedReader(click_log, _RAW_COLUMNS, "\t") for click_log in files)
    tables = (table for reader in readers for table, _ in reader.read_chunks(["bidid"]))
    return pl.DataFrame(pa.concat_tables(tables))["bidid"].implode()


def _build_raw_source(file: InputFile) -> DataSource:
    stored_columns = (*_RAW_COLUMNS, *_OUTCOME_COLUMNS)[: len(_split_first_line(file))]
    reader = DelimitedReader(file, stored_columns, "\t")
    click_logs = () if "nclick" in stored_columns else _find_click_logs(file)
    time = pl.col("timestamp").str.head(14).str.to_datetime("%Y%m%d%H%M%S", strict=False)
    derived = {"weekday": time.dt.weekday() % 7, "hour": time.dt.hour()}
    if "nclick" in stored_columns:
        derived["click"] = pl.col("nclick") != "0"
    elif click_logs:
        derived["click"] = pl.col("bidid").is_in(_read_clicked_bid_ids(file, click_logs))

    def read_chunks(columns: Sequence[str]) -> Iterator[TableChunk]:
        required = {*columns, "bidid", "timestamp", "nclick"}
        chunks = reader.read_chunks([name for name in stored_columns if name in required])
        for table, row_numbers in chunks:
            frame = pl.DataFrame(table).with_columns(
                expression.cast(pl.Int8).cast(pl.String).fill_null("").alias(name)
                for name, expression in derived.items()
            )
            yield frame.select(columns).to_arrow(), row_numbers

    hint = "" if "click" in derived else "pass the click log (clk.*.txt) with the impression log"
    return DataSource(
        str(file.path),
        "iPinYou raw",
        (*(name for name in _DERIVED_COLUMNS if name in derived), *stored_columns),
        read_chunks,
        companion_files=click_logs,
        missing_column_hint=hint,
    )


def detect_format(file: InputFile) -> DataSource | None:
    values = _split_first_line(file)
    if len(values) in (27, 29) and re.fullmatch(r"\d{17}", values[4]):
        columns = (*_DERIVED_COLUMNS, *_RAW_COLUMNS, *_OUTCOME_COLUMNS)[: len(values)]
        return DelimitedReader(file, columns, "\t").build_source("iPinYou formalised")
    log_type = _get_log_type(file)
    if log_type == _IMPRESSION_LOG_TYPE:
        return _build_raw_source(file)
    if log_type is not None:
        message = "is an iPinYou click or conversion log; pass the impression log (imp.*)"
        raise LogError(f"{file.path}: {message}")
    return None
