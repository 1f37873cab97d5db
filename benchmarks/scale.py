"""Training at the paper's scale, from a synthetic CSV file to a bundle.

python -m benchmarks.scale [paper] [memory] [distributed]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.target_checker import TargetChecker
from clickodds.artifacts.bundle import read_manifest
from clickodds.artifacts.versions import find_bundle
from clickodds_training.data.synthetic import SyntheticDataGenerator
from tests.support.processes import CLICKODDS, find_free_port

PAPER_ROW_COUNT, PAPER_VALUE_COUNT, CLICK_RATE = 19_500_000, 940_000, 0.00075  # As in iPinYou.
ONE_EPOCH = ("--effort", "0", "--epochs", "1")


class RunResult(NamedTuple):
    seconds: float
    gigabytes: float
    log_loss: float


def get_anonymous_bytes(pid):
    """Return the resident size minus memory-mapped files, which the kernel can evict."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def measure_training(generator, row_count, options=(), launcher=()):
    with tempfile.TemporaryDirectory() as directory:
        log, test, model = (Path(directory, name) for name in ("log.csv", "test.csv", "model"))
        generator.write_log(log, row_count)
        generator.write_log(test, 1_000_000, seed=1)
        command = [*launcher, CLICKODDS, "train", log, "--out", model, *options]
        env = os.environ | {"CLICKODDS_CACHE_DIR": str(Path(directory, "cache"))}
        start_time, peak_bytes = time.perf_counter(), 0
        with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak_bytes = max(peak_bytes, get_anonymous_bytes(process.pid))
                time.sleep(0.05)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            sys.exit("training failed")
        evaluate_command = [CLICKODDS, "evaluate", model, test, "--json"]
        metrics = json.loads(subprocess.check_output(evaluate_command))
        vocabulary_size = read_manifest(find_bundle(model)).table.rows
        memory = "" if launcher else f", {peak_bytes / 1e9:.2f} GB of anonymous memory"
        print(
            f"{row_count:,} rows ({log.stat().st_size / 1e9:.1f} GB), "
            f"{vocabulary_size:,} vocabulary entries: {seconds:.0f} s{memory}; "
            f"test AUC {metrics['auc']:.4f}, log loss {metrics['log_loss']:.5f}",
            flush=True,
        )
    return RunResult(seconds, peak_bytes / 1e9, metrics["log_loss"])


def measure_paper_scale(checker):
    generator = SyntheticDataGenerator(click_rate=CLICK_RATE, value_count=PAPER_VALUE_COUNT)
    tenth, full = (
        measure_training(generator, row_count)
        for row_count in (PAPER_ROW_COUNT // 10, PAPER_ROW_COUNT)
    )
    checker.check_target(
        "time ratio for ten times the rows", full.seconds / tenth.seconds, maximum=12
    )
    checker.check_target("peak anonymous memory in GB", full.gigabytes, maximum=3)


def measure_memory(checker):
    """Use so few distinct values that every log has all of them, which fixes the table size."""
    generator = SyntheticDataGenerator(click_rate=CLICK_RATE, value_count=50_000)
    _, full, double = (
        measure_training(generator, row_count, ONE_EPOCH)
        for row_count in (PAPER_ROW_COUNT // 10, PAPER_ROW_COUNT, 2 * PAPER_ROW_COUNT)
    )
    checker.check_target(
        "memory ratio for twice the paper's rows", double.gigabytes / full.gigabytes, maximum=1.1
    )


def measure_distributed(checker):
    generator, torchrun = (
        SyntheticDataGenerator(value_count=100_000),
        Path(sys.executable).with_name("torchrun"),
    )
    rendezvous_options = ("--master-addr=127.0.0.1", f"--master-port={find_free_port()}")
    launchers = (), (torchrun, "--nproc-per-node=2", *rendezvous_options, "--no-python")
    single_process, two_processes = (
        measure_training(generator, 1_000_000, ("--effort", "0"), launcher)
        for launcher in launchers
    )
    checker.check_target(
        "log loss of two processes relative to one",
        two_processes.log_loss / single_process.log_loss,
        maximum=1.002,
    )


def main():
    parts = {
        "paper": measure_paper_scale,
        "memory": measure_memory,
        "distributed": measure_distributed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(parts)}")
    checker = TargetChecker()
    for name in parser.parse_args().parts or parts:
        parts[name](checker)
    checker.exit()


if __name__ == "__main__":
    main()
