import polars as pl


def test_generate_writes_requested_row_count(run_cli, tmp_path):
    assert "synthetic" in run_cli("generate", "--out", tmp_path / "log.csv", "--rows", 300)
    assert pl.read_csv(tmp_path / "log.csv").shape == (300, 26)
