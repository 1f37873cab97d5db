"""Load generation with wrk, with concurrent verification of the responses."""

import json
import os
import random
import subprocess
import time
from pathlib import Path

import httpx
import numpy as np

SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]
PIN_TO_SERVER_CORE = ("taskset", "-c", str(SERVER_CORE))
PIN_TO_CLIENT_CORE = ("taskset", "-c", str(CLIENT_CORE))
_SCRIPT = Path(__file__).with_name("wrk.lua")


def check_response(client, requests, index):
    body, headers = requests.messages[index]
    response = client.post(requests.path, content=body, headers=headers)
    scores = requests.parse_scores(response.raise_for_status())
    np.testing.assert_allclose(scores, requests.expected[index], rtol=0, atol=1e-5)


def start_wrk(url, requests, connections, seconds):
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s", "-s", _SCRIPT]
    command = [*PIN_TO_CLIENT_CORE, "wrk", *options, url, "--", requests.file, str(random.random())]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def collect_wrk_result(wrk, requests):
    """Return the rate in rows per second and the latency percentiles in microseconds."""
    result = json.loads(wrk.communicate()[0].splitlines()[-1])
    if result.pop("errors"):
        raise RuntimeError(f"some {requests.name} requests failed")
    return result | {"rate": result["rate"] * requests.rows_per_request}


def measure_load(url, requests, connections, seconds):
    with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
        wrk = start_wrk(url, requests, connections, seconds)
        while wrk.poll() is None:
            check_response(client, requests, random.randrange(len(requests.messages)))
            time.sleep(0.2)
    return collect_wrk_result(wrk, requests)
