"""Replaying a log against a service, and comparing its predictions with offline ones."""

from pathlib import Path
from typing import Any

import numpy as np

from clickodds.arrays import Float32Array
from clickodds.artifacts.bundle import read_manifest
from clickodds.artifacts.versions import is_bundle, is_version_name
from clickodds.client.http_client import Client
from clickodds.errors import InputError
from clickodds.inference.predictor import Predictor
from clickodds_training.config.data_settings import ParseOptions
from clickodds_training.evaluation.load_generator import (
    ReplayOptions,
    ReplayResponse,
    build_requests,
    send_requests,
)
from clickodds_training.evaluation.scoring import get_model_roles, open_log_for_model, score_batches
from clickodds_training.io.log_reader import LogInput, LogReader

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}
_MAX_REPORTED_ERRORS = 5


def _find_bundle_path(model_path: Path, version: str) -> Path:
    if is_bundle(model_path) and read_manifest(model_path).version == version:
        return model_path
    path = (model_path.resolve().parent if is_bundle(model_path) else model_path) / version
    if not (is_version_name(version) and is_bundle(path)):
        raise InputError(f"the service uses version {version!r}, which is not in {model_path}")
    return path


def _score_offline(predictor: Predictor, log: LogReader, min_row_count: int) -> Float32Array:
    chunks, row_count = [], 0
    for batch, probabilities in score_batches(predictor, log):
        chunks.append(probabilities.reshape(len(batch), len(predictor.manifest.labels)))
        if (row_count := row_count + len(batch)) >= min_row_count:
            break
    return np.concatenate(chunks)


def _compare_predictions(
    responses: list[ReplayResponse], offline: Float32Array, tolerance: float
) -> dict[str, Any]:
    actual = np.concatenate([response.probabilities for response in responses])
    expected = np.concatenate([offline[each.first_row : each.end_row] for each in responses])
    differences = np.abs(actual - expected)
    end_offsets = np.cumsum([len(response.probabilities) for response in responses])
    worst_index = int(np.searchsorted(end_offsets, differences.max(axis=1).argmax(), side="right"))
    return {
        "rows": len(differences),
        "differing": int((differences > tolerance).any(axis=1).sum()),
        "max_difference": float(differences.max()),
        "max_relative_difference": float((differences / np.maximum(expected, 1e-12)).max()),
        "worst_request": responses[worst_index].location,
    }


def replay_log(
    client: Client,
    model_path: Path,
    data: LogInput,
    options: ReplayOptions,
    parse_options: ParseOptions | None = None,
) -> dict[str, Any]:
    """Return the report that `clickodds replay --json` prints.

    Args:
        model_path: The model directory with the versions that the service uses, or one of them.
    """
    live_manifest = read_manifest(_find_bundle_path(model_path, client.model().version))
    log = open_log_for_model(live_manifest, data, parse_options)
    requests = list(build_requests(log, get_model_roles(live_manifest, log), options))
    responses, error_counts, elapsed_seconds = send_requests(client, requests, options)
    versions: dict[str, dict[str, Any]] = {}
    for version in sorted({response.version for response in responses}):
        version_responses = [response for response in responses if response.version == version]
        predictor = Predictor.load(_find_bundle_path(model_path, version))
        if predictor.manifest.history_length:  # Its predictions depend on the history store.
            versions[version] = {"rows": sum(len(each.probabilities) for each in version_responses)}
            continue
        log = open_log_for_model(predictor.manifest, data, parse_options)
        offline = _score_offline(predictor, log, max(each.end_row for each in version_responses))
        versions[version] = _compare_predictions(version_responses, offline, options.tolerance)
    latencies_ms = [1000 * response.latency_seconds for response in responses]
    return {
        "requests": len(responses) + error_counts.total(),
        "failed": error_counts.total(),
        "failures": dict(error_counts.most_common(_MAX_REPORTED_ERRORS)),
        "rows": sum(result["rows"] for result in versions.values()),
        "differing": sum(result.get("differing", 0) for result in versions.values()),
        "seconds": elapsed_seconds,
        "versions": versions,
        "latency_ms": {
            name: float(np.percentile(latencies_ms, percentile))
            for name, percentile in _PERCENTILES.items()
            if responses
        },
    }


def format_replay_report(report: dict[str, Any]) -> str:
    lines = [
        f"Sent {report['requests']:,} requests in {report['seconds']:.2f} s; "
        f"{report['failed']:,} failed.",
        *(f"  {count:,} times: {message}" for message, count in report["failures"].items()),
    ]
    for version, result in report["versions"].items():
        if "differing" not in result:
            lines.append(
                f"Version {version} reads stored histories, so its scores are not compared."
            )
            continue
        lines.append(
            f"Version {version}: {result['differing']:,} of {result['rows']:,} scores differ "
            f"from the offline scores; the largest difference is {result['max_difference']:.2g}"
            + (f", at {result['worst_request']}." if result["differing"] else ".")
        )
    if latencies := report["latency_ms"]:
        percentiles = ", ".join(f"{name} {value:.2f}" for name, value in latencies.items())
        lines.append(f"Latency in ms: {percentiles}")
    return "\n".join(lines)
