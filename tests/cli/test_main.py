"""Behavior that all commands share: help, optional dependencies and error messages."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import polars as pl
import pytest

from clickodds_cli.extras import MODULES_BY_EXTRA
from clickodds_cli.registry import COMMANDS

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def enter_directory_with_log(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    pl.DataFrame({"click": [0, 1] * 40, "slot": "top"}).write_csv("log.csv")


def test_help_lists_commands_in_workflow_order_without_heavy_imports():
    blocked = "numpy=None, torch=None, polars=None, pydantic=None, fastapi=None"
    script = f"import sys; sys.modules.update({blocked}); import clickodds_cli.main as m; m.main()"
    output = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    names = ("demo", "train", "evaluate", "serve", "export")
    offsets = [output.index(f"│ {name} ") for name in names]
    assert offsets == sorted(offsets)


def test_every_command_module_is_registered():
    modules = {path.stem for path in (ROOT / "cli/clickodds_cli/commands").glob("[!_]*.py")}
    assert modules == {spec.function.__module__.rpartition(".")[2] for spec in COMMANDS.values()}


def test_declared_dependencies_match_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    distributions_by_module = packages_distributions()

    def parse_requirement_names(requirements):
        return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}

    def get_distributions(modules):
        return {distributions_by_module[module][0].lower().replace("_", "-") for module in modules}

    for extra, requirements in project["optional-dependencies"].items():
        assert get_distributions(MODULES_BY_EXTRA[extra]) == parse_requirement_names(requirements)
    imported_modules = {
        (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
        for directory in ("cli", "core", "service", "training")
        for path in (ROOT / directory).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    excluded = {*sys.stdlib_module_names, "llvmlite"}.union(*MODULES_BY_EXTRA.values())
    base_modules = {
        name for name in imported_modules - excluded if not name.startswith("clickodds")
    }
    assert get_distributions(base_modules) == parse_requirement_names(project["dependencies"])


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [
        ("train log.csv --out m", "onnxscript", "train"),
        ("compare log.csv --test log.csv", "matplotlib", "train"),
        ("neighbours m --word a", "torch", "train"),
        ("serve m", "uvloop", "serve"),
        ("demo", "fastapi_offline", "serve,train"),
    ],
)
def test_missing_extra_prints_install_command(run_failing_cli, monkeypatch, command, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in run_failing_cli(*command.split())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train log.csv --out m --ignore a --ignore b", "Pass --ignore once"),
        ("train log.csv --out log.csv", "log.csv is a file; --out"),
        ("train log.csv --out m --time click", "'click' is assigned conflicting roles"),
        ("train log.csv --out m --config no.toml", "error: no.toml: No such file"),
        ("train log.csv --out m --encoding hex", "no such text encoding"),
        ("compare log.csv --test log.csv --test-negative-rate 3", "error: --test-negative-rate:"),
        ("evaluate log.csv m", "log.csv is a file; expected a model directory"),
        ("generate --rows 9 --out log.csv/x.csv", "cannot write log.csv/x.csv: Not a directory"),
    ],
)
def test_invalid_arguments_print_specific_error(run_failing_cli, command, message):
    assert message in run_failing_cli(*command.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[train]\nepochs = 2", "there is no section [train]"),
        (b"[openrtb.colums]\na = 'b'", "there is no setting 'openrtb.colums'"),
        (b"min-count = 1\nmin_count = 2", "sets 'min-count' twice"),
        (b"model = fnn", "is not TOML: Invalid value (at line 1"),
        ("epochs = 2".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_invalid_configuration_prints_specific_error(run_failing_cli, content, message):
    Path("train.toml").write_bytes(content)
    assert message in run_failing_cli("train", "log.csv", "--out", "m", "--config", "train.toml")
