"""Each peer library has its own virtual environment under .peers/, with pinned packages.

python -m benchmarks.peers NAME...    installs the environments in advance
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[1]
# Unpinned, torch resolves to its newest release and gigabytes of CUDA libraries.
TORCH = "torch==2.13.0"
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS"), "1"
)


@dataclass(frozen=True)
class Peer:
    name: str
    packages: tuple[str, ...]

    @property
    def directory(self) -> Path:
        return ROOT / ".peers" / self.name

    def install(self) -> Path:
        """Create the environment if its pins have changed, and return its bin directory."""
        pins_file, pins = self.directory / "pins.txt", "\n".join(self.packages)
        self.directory.parent.mkdir(exist_ok=True)
        with FileLock(f"{self.directory}.lock"):
            if not pins_file.exists() or pins_file.read_text() != pins:
                print(f"Installing {' '.join(self.packages)}", file=sys.stderr)
                venv = [sys.executable, "-m", "venv", "--clear", "--without-pip", self.directory]
                subprocess.run(venv, check=True)
                pip = [sys.executable, "-m", "pip", "--python", self.directory, "install"]
                options = ["--quiet", "--no-compile", "--disable-pip-version-check"]
                subprocess.run([*pip, *options, *self.packages], check=True, stdout=sys.stderr)
                pins_file.write_text(pins)
        return self.directory / "bin"

    def build_command(self, *arguments: object, program: str = "python") -> list[str]:
        """Build a command line in the environment, for a caller that manages the process."""
        return [str(self.install() / program), *map(str, arguments)]

    def run(self, *arguments: object, env: Mapping[str, str] = {}) -> Any:
        """Run `python ARGUMENTS` and parse the last line of its output as JSON."""
        return run_for_json(self.build_command(*arguments), env)


def run_for_json(command: list[str], env: Mapping[str, str] = {}) -> Any:
    """Run in the repository root, so that `-m benchmarks.NAME` works in any environment."""
    process = subprocess.run(
        command, env={**os.environ, **env}, cwd=ROOT, capture_output=True, text=True
    )
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1])


_COMMON_PACKAGES = ("numpy==2.4.6", "pandas==3.1.2", "scikit-learn==1.9.1")
CLASSIC = Peer("classic", (*_COMMON_PACKAGES, "lightgbm==4.7.0", "vowpalwabbit==9.11.9"))
CATBOOST = Peer("catboost", (*_COMMON_PACKAGES, "catboost==1.2.10"))
DEEPCTR = Peer("deepctr", (*_COMMON_PACKAGES, TORCH, "deepctr-torch==0.3.0", "packaging==25.0"))

if __name__ == "__main__":
    peers_by_name = {peer.name: peer for peer in (CLASSIC, CATBOOST, DEEPCTR)}
    for name in sys.argv[1:] or peers_by_name:
        peers_by_name[name].install()
