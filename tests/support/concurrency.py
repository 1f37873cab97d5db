"""Sends requests so that a server reads all of them in one event loop iteration."""

import json
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import psutil

from tests.support.processes import wait_until


def post_simultaneously(server, requests):
    """Send (path, JSON body) pairs while the workers are suspended; return (status, body) pairs."""
    with ExitStack() as stack:
        connections = [
            stack.enter_context(closing(HTTPConnection("127.0.0.1", server.port, timeout=60)))
            for _ in requests
        ]
        for connection in connections:  # Ensures that the server has accepted the connection.
            connection.request("GET", "/health/ready")
            connection.getresponse().read()
        with ExitStack() as suspension:
            for worker in map(psutil.Process, server.get_worker_pids()):
                worker.suspend()
                suspension.callback(worker.resume)
                wait_until(lambda worker=worker: worker.status() == psutil.STATUS_STOPPED)
            for connection, (path, body) in zip(connections, requests, strict=True):
                connection.request("POST", path, json.dumps(body).encode())
        responses = [connection.getresponse() for connection in connections]
        return [(response.status, json.loads(response.read())) for response in responses]
