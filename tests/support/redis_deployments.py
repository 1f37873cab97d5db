"""Real Redis deployments beyond one plain server."""

import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.processes import Redis, find_free_port, wait_until

SLOT_COUNT = 2**14


@contextmanager
def start_cluster(node_count=3):
    """Yield the nodes of a ready cluster whose slots are evenly distributed."""
    with ExitStack() as stack:
        bus_ports = [find_free_port() for _ in range(node_count)]
        options = ("--cluster-enabled", "yes", "--bind-source-addr", "127.0.0.1")
        nodes = [stack.enter_context(Redis(*options, "--cluster-port", bus)) for bus in bus_ports]
        for index, node in enumerate(nodes):
            first, last = (
                SLOT_COUNT * index // node_count,
                SLOT_COUNT * (index + 1) // node_count - 1,
            )
            node.client.execute_command("CLUSTER ADDSLOTSRANGE", first, last)
            node.client.execute_command("CLUSTER SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(nodes):
            for other, bus in zip(nodes[:index], bus_ports, strict=False):
                node.client.execute_command("CLUSTER MEET", "127.0.0.1", other.port, bus)
        wait_until(lambda: all(is_cluster_ready(node) for node in nodes))
        yield nodes


def is_cluster_ready(node):
    return node.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok"


def migrate_slot(key, source, target, nodes):
    slot = source.client.execute_command("CLUSTER KEYSLOT", key)
    old, new = (node.client.execute_command("CLUSTER MYID") for node in (source, target))
    target.client.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", old)
    source.client.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", new)
    keys = source.client.execute_command("CLUSTER GETKEYSINSLOT", slot, 100)
    source.client.migrate("127.0.0.1", target.port, keys, 0, 1000)
    for node in (target, *nodes):
        node.client.execute_command("CLUSTER SETSLOT", slot, "NODE", new)


@contextmanager
def start_tls_redis(directory, *options):
    """Yield a server's TLS port and its self-signed certificate."""
    key, certificate, port = directory / "key.pem", directory / "certificate.pem", find_free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *subject, *files], check=True, capture_output=True)
    tls = ("--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key)
    with Redis(*tls, "--tls-auth-clients", "no", *options):
        yield port, certificate
