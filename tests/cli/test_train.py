"""`clickodds train` under SIGINT, with a full disk, and under torchrun."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from clickodds import Predictor
from clickodds.artifacts.versions import list_versions
from clickodds_training import train
from tests.support.processes import find_free_port, wait_until
from tests.support.training_data import generate_interaction_log

CLICKODDS, TORCHRUN = (Path(sys.executable).with_name(name) for name in ("clickodds", "torchrun"))
TEST_ROWS, TRUE_PROBABILITIES = generate_interaction_log(2000, seed=1)
CONFIG = """
start = "random"
activation = "relu"
hidden = [32, 8]
learning_rate = 0.003
table_rate = 0.5
damping = 1
l2 = 0.001
patience = 1000
refit = false
effort = 0
report = false
checkpoint_seconds = 0
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The paths of the log and the configuration file."""
    directory = tmp_path_factory.mktemp("files")
    generate_interaction_log()[0].write_csv(directory / "log.csv")
    (directory / "train.toml").write_text(CONFIG)
    return directory / "log.csv", directory / "train.toml"


def build_command(files, model_directory, *options):
    return [CLICKODDS, "train", files[0], "--config", files[1], "--out", model_directory, *options]


def test_interrupted_run_adds_no_version_and_resumes_from_checkpoint(files, tmp_path, capsys):
    uninterrupted = train(files[0], tmp_path, config=files[1], epochs=25, quiet=True)
    command = build_command(files, tmp_path, "--epochs=25")
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: list(tmp_path.glob(".resume-*/*.pt")), timeout_seconds=60)
        finally:
            process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert list_versions(tmp_path) == [uninterrupted.version]

    resumed = train(files[0], tmp_path, config=files[1], epochs=25)
    assert "Resuming statistics from epoch" in capsys.readouterr().err
    np.testing.assert_array_equal(
        resumed.bundle.load_embedding_table(), uninterrupted.bundle.load_embedding_table()
    )
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("checkpoint_seconds", [0, 1000], ids=["checkpoint", "bundle"])
def test_full_disk_leaves_no_partial_version(files, tmp_path, checkpoint_seconds):
    options = {"config": files[1], "epochs": 1, "hidden": (600, 200), "quiet": True}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            train(files[0], tmp_path, checkpoint_seconds=checkpoint_seconds, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list_versions(tmp_path)
    # The complete checkpoint of an earlier, smaller fit may remain.
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "fit-1.pt"]


def test_distributed_training_matches_single_process(files, tmp_path):
    port = f"--master-port={find_free_port()}"
    launcher = [TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", port, "--no-python"]
    completed = subprocess.run(
        [*launcher, *build_command(files, tmp_path / "two", "--epochs=15")],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert completed.returncode == 0, completed.stderr
    assert completed.stdout.count("Wrote") == len(list_versions(tmp_path / "two")) == 1
    result = train(files[0], tmp_path / "one", config=files[1], epochs=15, quiet=True)
    single, distributed = (Predictor.load(path) for path in (result, tmp_path / "two"))
    assert distributed.manifest.metrics["log_loss"] == pytest.approx(
        result.metrics["log_loss"], abs=3e-3
    )
    assert np.abs(distributed.predict(TEST_ROWS) - TRUE_PROBABILITIES).mean() < 0.05
    assert 0 < np.abs(distributed.predict(TEST_ROWS) - single.predict(TEST_ROWS)).mean() < 0.02
