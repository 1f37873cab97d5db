import csv
import json
import resource
import signal
import subprocess

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from clickodds import ClickoddsError
from clickodds.artifacts.versions import find_bundle
from tests.support.logs import (
    build_dataset,
    create_random_bundle,
    format_csv,
    format_json_lines,
    map_column,
    write_file,
)
from tests.support.processes import wait_until


def assert_output_unchanged(output_path):
    assert output_path.read_text() == "old"
    assert {path.name for path in output_path.parent.iterdir()} == {"log.csv", output_path.name}


@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet"])
def test_score_preserves_row_order_across_files(
    run_cli, model_directory, rows, expected_scores, tmp_path, name
):
    german_rows = map_column(rows[:90], "price", lambda price: str(price).replace(".", ","))
    first = write_file(tmp_path / "a.csv", format_csv(german_rows, ";").replace("city", " City", 1))
    second = write_file(tmp_path / "b.jsonl", format_json_lines(rows[90:]))
    assert "200 rows" in run_cli("score", model_directory, first, second, "--out", tmp_path / name)
    scores = (pl.read_csv if name.endswith("csv") else pl.read_parquet)(tmp_path / name)
    assert scores["request_id"].to_list() == [row["request_id"] for row in rows]
    np.testing.assert_allclose(scores["probability"], expected_scores, atol=1e-6)


def test_score_parses_ids_with_thousands_separators(
    run_cli, model_directory, rows, expected_scores, log_path
):
    write_file(log_path, format_csv(map_column(rows, "ad_id", "{:,}".format)))
    output_path = log_path.with_name("out.csv")
    run_cli("score", model_directory, log_path, "--out", output_path)
    np.testing.assert_allclose(pl.read_csv(output_path)["probability"], expected_scores, atol=1e-6)


def test_score_copies_selected_columns_and_renames_existing_scores(
    run_cli, model_directory, rows, log_path
):
    sparse_row = dict.fromkeys(rows[0], "") | {"request_id": "only"}
    write_file(log_path, format_csv([rows[0] | {"probability": 2}, sparse_row]))
    output_path = log_path.with_name("out.csv")
    run_cli("score", model_directory, log_path, "--out", output_path, "--keep", "probability")
    assert pl.read_csv(output_path).columns == ["earlier_probability", "probability"]
    run_cli("score", model_directory, log_path, "--out", output_path, "--keep", "")
    assert pl.read_csv(output_path).shape == (2, 1)


def test_score_escapes_spreadsheet_formulas(run_cli, model_directory, rows, log_path):
    formulas, plain_values = ["=1+1", " @SUM(A1)", "+a", "-1+1", "\tx"], ["-1.5", "a=b"]
    write_file(
        log_path, format_csv([rows[0] | {"=note": text} for text in formulas + plain_values])
    )
    output_path = log_path.with_name("out.csv")
    run_cli("score", model_directory, log_path, "--out", output_path)
    with output_path.open(newline="") as file:
        notes = [row["'=note"] for row in csv.DictReader(file)]
    assert notes == [f"'{formula}" for formula in formulas] + plain_values


@pytest.mark.parametrize(
    ("format_log", "message"),
    [
        (lambda rows: format_csv(rows).replace("city", "town", 1), "has no column 'city'"),
        (lambda rows: format_csv([*rows, rows[0] | {"price": "inf"}]), "row 202, column 'price'"),
        (lambda rows: format_csv(rows)[:-40], "row 201: "),
    ],
    ids=["missing column", "infinite value", "truncated row"],
)
def test_invalid_log_leaves_existing_output_unchanged(
    run_failing_cli, model_directory, rows, log_path, format_log, message
):
    write_file(log_path, format_log(rows))
    output_path = write_file(log_path.with_name("out.csv"), "old")
    assert message in run_failing_cli("score", model_directory, log_path, "--out", output_path)
    assert message in run_failing_cli("evaluate", model_directory, log_path, "--negative-rate", 1)
    assert_output_unchanged(output_path)


def test_score_rejects_invalid_output_path(run_failing_cli, model_directory, log_path):
    command = ("score", model_directory, log_path, "--out")
    assert "one of the input files" in run_failing_cli(*command, log_path)
    assert "must end in" in run_failing_cli(*command, log_path.with_suffix(".xlsx"))
    assert "inside a version" in run_failing_cli(*command, find_bundle(model_directory) / "x.csv")


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_full_disk_leaves_existing_output_unchanged(
    run_cli, run_failing_cli, model_directory, log_path, name
):
    output_path = write_file(log_path.with_name(name), "old")
    # Let numba write its cache before the limit.
    run_cli("evaluate", model_directory, log_path, "--negative-rate", 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        message = run_failing_cli("score", model_directory, log_path, "--out", output_path)
        with pytest.raises(ClickoddsError, match=r"cannot write the encoded.*CLICKODDS_CACHE_DIR"):
            build_dataset(log_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith(f"error: cannot write {output_path}")
    assert_output_unchanged(output_path)


def test_sigint_leaves_existing_output_unchanged(base_install_command, model_directory, log_path):
    header, _, body = log_path.read_text().partition("\n")
    write_file(log_path, f"{header}\n{body * 4000}")
    output_path = write_file(log_path.with_name("out.csv"), "old")
    command = [*base_install_command, "score", model_directory, log_path, "--out", output_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        wait_until(lambda: any(path.stat().st_size for path in log_path.parent.glob(".*.partial")))
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == 130
    assert_output_unchanged(output_path)


def test_score_reports_the_number_of_escaped_cells(run_cli, model_directory, rows, log_path):
    command = ("score", model_directory, log_path, "--out", log_path.with_name("out.csv"))
    assert "Changed" not in run_cli(*command)
    write_file(log_path, format_csv([rows[0] | {"note": text} for text in ("=1", "-1", "@a")]))
    assert "Changed 2 cells" in run_cli(*command)


@pytest.mark.parametrize("input_format", ["parquet", "ndjson"])
def test_parquet_output_keeps_input_types_and_values(
    run_cli, model_directory, rows, expected_scores, tmp_path, input_format
):
    frame = pl.DataFrame(rows).with_columns(
        pl.col("tags").str.split("|"),
        note=pl.lit("=1+1"),
        flag=pl.when(pl.col("click") == 1).then(True),
        device=pl.struct(width=pl.col("click"), name=pl.lit("")),
    )
    if input_format == "parquet":
        frame = frame.with_columns(pl.col("time").str.to_datetime(), pl.col("click").cast(pl.Int8))
    getattr(frame[:90], f"write_{input_format}")(tmp_path / "log1")
    getattr(frame[90:].drop("note"), f"write_{input_format}")(tmp_path / "log2")
    run_cli("score", model_directory, tmp_path / "log*", "--out", tmp_path / "out.parquet")
    scores = pl.read_parquet(tmp_path / "out.parquet")
    expected = frame.with_columns(note=pl.when(pl.int_range(pl.len()) < 90).then("note"))
    assert_frame_equal(scores.drop("probability"), expected)
    np.testing.assert_allclose(scores["probability"], expected_scores, atol=1e-6)


def test_parquet_output_has_text_for_a_column_of_mixed_types(
    run_cli, model_directory, rows, log_path
):
    write_file(log_path, format_json_lines([rows[0] | {"x": x} for x in (7, ["a", "b"], "")]))
    run_cli("score", model_directory, log_path, "--out", output := log_path.with_name("o.parquet"))
    assert pl.read_parquet(output)["x"].to_list() == ["7", "a|b", None]


def test_evaluate_by_large_numbers_includes_every_row(run_cli, rows, tmp_path, log_path):
    frame = pl.DataFrame(rows).with_columns(price=1_000_000 + pl.col("price") / 1000)
    frame.write_csv(log_path)
    bundle = create_random_bundle(tmp_path / "model", build_dataset(frame))
    report = json.loads(run_cli("evaluate", bundle.path, log_path, "--by", "price", "--json"))
    assert len(report["groups"]) == 8
    assert sum(group["rows"] for group in report["groups"].values()) == len(rows)
