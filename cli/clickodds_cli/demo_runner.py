"""The steps of `clickodds demo`. Importing this module loads both optional dependency groups."""

import json
import os
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import typer

import clickodds_service.server  # noqa: F401  (Detects a broken install before training.)
from clickodds.artifacts.bundle import SAMPLES_FILE
from clickodds.artifacts.versions import find_bundle
from clickodds.client.http_client import Client
from clickodds.errors import ClickoddsError, UnavailableError
from clickodds_cli.demo_learning import LEARNER_ENVIRONMENT, learn_new_campaign
from clickodds_training.data.synthetic import SyntheticDataGenerator
from clickodds_training.evaluation.metrics import compute_auc
from clickodds_training.pipelines.training import train

_STARTUP_TIMEOUT_SECONDS = 180
_TEST_ROW_COUNT = 20_000


def _print_heading(title: str) -> None:
    typer.secho(f"\n{title}", bold=True)


def _train_model(data: Any, model_directory: Path, **options: Any) -> None:
    result = train(data, model_directory, **options)
    assert result is not None  # It is None only for a non-zero rank under torchrun.
    typer.echo(result.format_summary())


@contextmanager
def _start_service(model_directory: Path, learn: bool) -> Iterator[tuple[Client, str]]:
    """Serve on a free local port, and yield a client and the base URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, token = f"http://127.0.0.1:{port}", secrets.token_urlsafe()
    # Do not inherit the settings of a production service, such as its Redis URL.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("CLICKODDS_")
    }
    environment |= {"CLICKODDS_ADMIN_TOKEN": token, "CLICKODDS_LOG_LEVEL": "warning"}
    environment |= LEARNER_ENVIRONMENT if learn else {}
    command = [sys.executable, "-m", "clickodds_cli", "serve", str(model_directory)]
    command += ["--port", str(port), "--workers", "2"]
    with (
        tempfile.TemporaryDirectory() as state_directory,
        subprocess.Popen([*command, "--state-dir", state_directory], env=environment) as process,
        Client(url, token=token) as client,
    ):
        try:
            deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
            while not _is_ready(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ClickoddsError("the service did not start")
                time.sleep(0.1)
            yield client, url
        finally:
            process.terminate()


def _is_ready(client: Client) -> bool:
    with suppress(UnavailableError):
        return bool(client.model())
    return False


def _score_synthetic_rows(client: Client, generator: SyntheticDataGenerator) -> None:
    frame, true_probabilities = generator.generate_frame(_TEST_ROW_COUNT, seed=1)
    response = client.batch(frame)
    labels, probabilities = frame["click"].to_numpy(), np.array(response.probabilities)
    typer.echo(
        f"Version {response.version} on {_TEST_ROW_COUNT:,} synthetic test rows over HTTP:\n"
        f"  AUC {compute_auc(labels, probabilities):.4f}; "
        f"ground truth {compute_auc(labels, true_probabilities):.4f}\n"
        f"  mean score {probabilities.mean():.4f}; ground truth {true_probabilities.mean():.4f}"
    )


def _score_sample_rows(client: Client, model_directory: Path) -> None:
    samples = json.loads((find_bundle(model_directory) / SAMPLES_FILE).read_bytes())
    response = client.batch(samples["rows"])
    max_difference = np.abs(np.subtract(response.probabilities, samples["probabilities"])).max()
    typer.echo(
        f"Version {response.version} on {len(samples['rows'])} rows of your log over HTTP:\n"
        f"  mean score {np.mean(response.probabilities):.4f}, "
        f"within {max_difference:.0e} of the offline scores"
    )


def _format_curl_command(url: str, example_row: dict[str, Any]) -> str:
    return f"  curl {url}/v1/predict -d {shlex.quote(json.dumps(example_row))}"


def run_demo_steps(
    log_path: Path | None, model_directory: Path, label: str, row_count: int
) -> None:
    """Use a synthetic log of `row_count` rows if `log_path` is None."""
    generator = SyntheticDataGenerator()
    data = log_path or generator.generate_frame(row_count)[0]

    def score_rows(client: Client) -> None:
        if log_path:
            _score_sample_rows(client, model_directory)
        else:
            _score_synthetic_rows(client, generator)

    data_description = log_path or f"{row_count:,} synthetic rows"
    _print_heading(f"1. Train a logistic regression baseline on {data_description}")
    _train_model(data, model_directory, label=label, model="lr")
    _print_heading("2. Serve the baseline and score")
    with _start_service(model_directory, learn=log_path is None) as (client, url):
        score_rows(client)
        _print_heading("3. Train an FNN while the baseline serves")
        _train_model(data, model_directory, label=label)
        _print_heading("4. Reload and score again")
        client.reload()
        score_rows(client)
        if log_path is None:
            _print_heading("5. Learn a new synthetic campaign from its outcomes, while serving")
            learn_new_campaign(client, generator)
        example_row = client.model().example
        if sys.stdin.isatty():
            _print_heading(f"Send a request from another terminal, or open the console at {url}")
            typer.echo(_format_curl_command(url, example_row))
            input("\nPress Enter to stop the service. ")
    _print_heading("To serve this model again and send a request:")
    program = sys.argv[0]
    if Path(program).is_relative_to(Path.cwd()):
        program = os.path.relpath(program)
    typer.echo(f"  {shlex.quote(program)} serve {shlex.quote(str(model_directory))}")
    typer.echo(_format_curl_command("http://127.0.0.1:8000", example_row))
