"""Runs each page's `sh` and `python` blocks in order, on the files that the quick start creates.

A block with a title is saved under that file name. `bash` blocks are not run, because they are slow
or need external resources.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir
from itertools import groupby, pairwise
from pathlib import Path

import httpx
import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from clickodds_cli.main import app
from clickodds_training import train
from tests.support.processes import CLICKODDS, TOKEN, Process, Redis, find_free_port

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def read_code_blocks(page):
    return [token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence"]


def list_anchors(page):
    return {
        re.sub(r"[^\w -]", "", title.content.lower()).replace(" ", "-")
        for token, title in pairwise(MarkdownIt().parse(page.read_text()))
        if token.type == "heading_open"
    }


def invoke_command(line, directory, environment=None):
    """Run a command in this process, to avoid importing torch again."""
    with chdir(directory):
        result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:], env=environment)
    assert result.exit_code == 0, f"{line}\n{result.output}\n{result.exception!r}"


@pytest.fixture(scope="module")
def quick_start_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("docs")
    invoke_command("clickodds generate --out log.csv --rows 3000", directory)
    invoke_command("clickodds generate --out test.csv --rows 1000 --seed 1", directory)
    options = {"effort": 0, "epochs": 1, "quiet": True}
    for seed in range(2):
        train(directory / "log.csv", directory / "models/ctr", seed=seed, **options)
    return directory


class ExampleRunner(ExitStack):
    """Runs one page's code blocks, with free ports substituted for the default ones."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.port, self.service = directory, find_free_port(), None
        self.redis = self.enter_context(Redis())
        self.python_script = ""
        self.environment = {
            "PATH": f"{Path(CLICKODDS).parent}:{os.environ['PATH']}",
            "CLICKODDS_ADMIN_TOKEN": TOKEN,
            "CLICKODDS_PORT": str(self.port),
            "CLICKODDS_WORKERS": "1",
        }

    def start_service(self, line):
        if self.service:
            self.service.stop()
        variables, _, options = line.partition("clickodds serve")
        command = ["bash", "-c", f"{variables} exec clickodds serve {options}"]
        self.service = self.enter_context(Process(command, self.environment, self.directory))
        url = f"http://127.0.0.1:{self.port}/health/ready"
        self.service.wait_until_ready(lambda: httpx.get(url).is_success, [httpx.TransportError])

    def run_script(self, interpreter, script):
        if str(self.port) in script and self.service is None:
            self.start_service("clickodds serve models/ctr")
        result = subprocess.run(
            [*interpreter, script],
            cwd=self.directory,
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{script}\n{result.stdout}\n{result.stderr}"

    def run_training(self, line):
        invoke_command(line, self.directory, self.environment)

    def find_handler(self, line):
        """Return the method that runs `line`, or None if bash does."""
        if line.startswith(("clickodds train", "clickodds compare")):
            return self.run_training
        return self.start_service if "clickodds serve" in line else None

    def run_block(self, block):
        text = re.sub(r"(?<=:)8000\b|(?<=--port )8000\b", str(self.port), block.content)
        text = re.sub(r"(?<=:)6379\b", str(self.redis.port), text)
        language, *attributes = shlex.split(block.info) or [""]
        if attributes:
            (self.directory / attributes[0].removeprefix("title=")).write_text(text)
        elif language == "python":
            self.python_script += text  # A block may use variables from earlier blocks.
            self.run_script([sys.executable, "-c"], self.python_script)
        elif language == "sh":
            lines = text.replace("\\\n", " ").splitlines()
            for handler, group in groupby(lines, self.find_handler):
                if handler:
                    for line in group:
                        handler(line)
                else:
                    self.run_script(["bash", "-euo", "pipefail", "-c"], "\n".join(group))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if {block.info for block in read_code_blocks(page)} & {"sh", "python"}],
    ids=lambda page: page.name,
)
def test_examples_run(page, quick_start_directory, tmp_path):
    with ExampleRunner(shutil.copytree(quick_start_directory, tmp_path / "work")) as runner:
        for block in read_code_blocks(page):
            runner.run_block(block)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_referenced_source_paths_exist(page):
    pattern = r"`((?:benchmarks|cli|core|deploy|service|tests|training)/[\w./-]*)`"
    assert [
        path for path in re.findall(pattern, page.read_text()) if not (ROOT / path).exists()
    ] == []


def test_pages_referenced_by_source_files_exist():
    sources = [ROOT / "Dockerfile"] + [
        path
        for directory in ("cli", "core", "deploy", "service", "training")
        for path in (ROOT / directory).rglob("*")
        if path.suffix in (".py", ".yaml") or path.name == "check"
    ]
    pages = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert pages
    assert [page for page in pages if not (ROOT / page).exists()] == []
