"""Server startup and the admin token."""

import subprocess

import pytest

from clickodds.errors import UnauthorizedError
from clickodds_service.settings import Settings
from clickodds_service.worker import Worker
from tests.support.processes import CLICKODDS, Server, find_free_port
from tests.support.random_model import add_version


def test_serve_reports_directory_without_model(tmp_path):
    command = [CLICKODDS, "serve", tmp_path, "--port", str(find_free_port())]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    [message] = result.stderr.splitlines()
    assert message.startswith("error: ")
    assert str(tmp_path) in message
    assert "no model" in message


def test_generated_admin_token_is_printed_once(tmp_path):
    add_version(tmp_path)
    with Server(tmp_path, admin_token="") as server:
        token = server.log.split("Admin token (shown once): ")[1].split()[0]
        response = server.post("/admin/reload", headers={"Authorization": f"Bearer {token}"})
        assert response.is_success
        assert server.log.count(token) == 1


def test_admin_token_is_stripped_and_blank_token_is_rejected(tmp_path):
    add_version(tmp_path / "ctr")

    def create_worker(token):
        return Worker(Settings(models=[str(tmp_path / "ctr")], admin_token=token), tmp_path)

    create_worker("secret\n").check_admin_token("Bearer secret")
    with pytest.raises(UnauthorizedError):
        create_worker("\n").check_admin_token("Bearer ")
