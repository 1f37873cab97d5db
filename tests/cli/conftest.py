import sys

import polars as pl
import pytest

from clickodds import Predictor
from clickodds_cli.main import main
from tests.support.logs import (
    build_dataset,
    create_random_bundle,
    format_csv,
    generate_shop_rows,
    write_file,
)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run a command that must succeed, and return its standard output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["clickodds", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert not exit_info.value.code
        return capsys.readouterr().out

    return run


@pytest.fixture
def run_failing_cli(monkeypatch, capsys):
    """Run a command that must fail, and return its exit message and standard error."""
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["clickodds", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert exit_info.value.code
        return f"{exit_info.value.code} {capsys.readouterr().err}"

    return run


@pytest.fixture(scope="session")
def base_install_command():
    """The command line of a process in which the train extra cannot be imported."""
    script = (
        "import sys; sys.modules.update(torch=None, sklearn=None, onnx=None);"
        "from clickodds_cli.main import main; main()"
    )
    return [sys.executable, "-c", script]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A random model for the shop log, with a negative sampling rate of 0.1."""
    dataset = build_dataset(pl.DataFrame(generate_shop_rows()), negative_rate=0.1)
    return create_random_bundle(tmp_path_factory.mktemp("model"), dataset).path.parent


@pytest.fixture
def rows():
    return generate_shop_rows(seed=1)


@pytest.fixture
def log_path(tmp_path, rows):
    return write_file(tmp_path / "log.csv", format_csv(rows))


@pytest.fixture
def expected_scores(model_directory, rows):
    return Predictor.load(model_directory).predict(rows)
