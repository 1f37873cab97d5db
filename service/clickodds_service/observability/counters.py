"""Memory-mapped counters that one worker increments and any worker can aggregate.

prometheus_client's multiprocess mode takes a lock for each increment and cannot add a batch to a
histogram, which would cost more than scoring the row.
"""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from clickodds.arrays import Float64Array
from clickodds.filesystem import write_atomically

Labels = tuple[tuple[str, str], ...]
Series = tuple[str, Labels]
"""A metric name and its label pairs."""


def build_series(name: str, **labels: object) -> Series:
    return name, tuple((label, str(value)) for label, value in labels.items())


def create_counters(directory: Path, series: Sequence[Series]) -> Float64Array:
    """Create one zeroed counter per series. Each counter must have a single writer thread."""
    directory.mkdir(parents=True, exist_ok=True)
    values_path = directory / f"{uuid.uuid4().hex}.values"
    # Avoid a sparse file: on a full disk, writing to an unallocated mapped page raises SIGBUS.
    values_path.write_bytes(bytes(8 * len(series)))
    with write_atomically(values_path.with_suffix(".series")) as temporary_path:
        temporary_path.write_text(json.dumps(series))
    return np.memmap(values_path, np.float64, "r+").view(np.ndarray)


def aggregate_counters(directories: Iterable[Path]) -> dict[Series, float]:
    totals: dict[Series, float] = defaultdict(float)
    for directory in directories:
        with suppress(FileNotFoundError):  # A version's counters are evicted with its bundle.
            for path in directory.glob("*.series"):
                values = np.fromfile(path.with_suffix(".values")).tolist()
                for (name, labels), value in zip(json.loads(path.read_text()), values, strict=True):
                    totals[name, tuple(map(tuple, labels))] += value
    return totals
