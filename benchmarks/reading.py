"""Encoding throughput: CSV against pandas with LabelEncoder, then the other input formats.

python -m benchmarks.reading [--rows N] [--repeats N]
"""

import argparse
import gzip
import tempfile
from functools import partial
from pathlib import Path

import msgspec
import pandas as pd
import polars as pl
from sklearn.preprocessing import LabelEncoder

from benchmarks.bodies import encode_openrtb_body
from benchmarks.target_checker import TargetChecker
from benchmarks.timing import measure_median_seconds
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.data.synthetic import SyntheticDataGenerator
from clickodds_training.preprocessing.prepare import prepare_dataset

GENERATOR = SyntheticDataGenerator(value_count=940_000)
FORMAT_ROW_COUNTS = (10_000, 500_000)
# The baseline neither counts labels nor selects crosses, so that stage is timed separately.
encode_dataset = partial(prepare_dataset, settings=DataSettings(cache=False, statistics=False))


def encode_with_pandas(path, columns):
    """The conventional approach, restricted to the columns that the model reads."""
    frame = pd.read_csv(path, usecols=["click", *columns], keep_default_na=False)
    for column in columns:
        frame[column] = LabelEncoder().fit_transform(frame[column])


def compare_with_pandas(log_path, row_count, repeats, checker):
    GENERATOR.write_log(log_path, row_count)
    columns = encode_dataset(log_path).schema.columns  # This also loads the compiled kernels.
    jobs = {
        "clickodds": partial(encode_dataset, log_path),
        "clickodds, with statistics": partial(prepare_dataset, log_path, DataSettings(cache=False)),
        "pandas": partial(encode_with_pandas, log_path, columns),
    }
    seconds = measure_median_seconds(jobs, repeats)
    print(f"\nRaw CSV to encoded rows, {row_count:,} rows")
    for name, duration in seconds.items():
        print(f"  {name:<30}{row_count / duration:>10,.0f} rows/s")
    checker.check_target(
        "throughput relative to pandas", seconds["pandas"] / seconds["clickodds"], minimum=4
    )


def _write_gzipped(frame, path):
    path.write_bytes(gzip.compress(frame.write_csv().encode(), 1))


def _write_with_dates(frame, path):
    times = pl.from_epoch(1_700_000_000 + 7 * pl.int_range(pl.len()))
    frame.with_columns(timestamp=times.dt.strftime("%d/%b/%Y:%H:%M:%S +0000")).write_csv(path)


def _write_bid_requests(frame, path):
    with path.open("wb") as file:
        for row in frame.iter_rows(named=True):
            line = {"click": row["click"], "request": msgspec.Raw(encode_openrtb_body(row)[0])}
            file.write(msgspec.json.encode(line) + b"\n")


WRITERS_BY_FORMAT = {
    "CSV": pl.DataFrame.write_csv,
    "CSV, gzipped": _write_gzipped,
    "CSV with formatted dates": _write_with_dates,
    "Parquet": pl.DataFrame.write_parquet,
    "JSON Lines": pl.DataFrame.write_ndjson,
    "OpenRTB": _write_bid_requests,
}


def measure_formats(directory, row_count, repeats):
    frame, _ = GENERATOR.generate_frame(row_count)
    jobs = {"Polars frame": partial(encode_dataset, frame)}
    for name, write in WRITERS_BY_FORMAT.items():
        write(frame, directory / name)
        jobs[name] = partial(encode_dataset, directory / name)
    print(f"\nOther formats, {row_count:,} rows")
    for name, duration in measure_median_seconds(jobs, repeats).items():
        print(f"  {name:<30}{duration:>7.2f} s{row_count / duration:>12,.0f} rows/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options, checker = parser.parse_args(), TargetChecker()
    with tempfile.TemporaryDirectory() as directory:
        compare_with_pandas(Path(directory, "log.csv"), options.rows, options.repeats, checker)
        for row_count in FORMAT_ROW_COUNTS:
            measure_formats(Path(directory), row_count, min(options.repeats, 3))
    checker.exit()


if __name__ == "__main__":
    main()
