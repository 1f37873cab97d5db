import json


def test_inspect_shows_versions_fields_and_files(run_cli, model_directory):
    description = json.loads(run_cli("inspect", model_directory, "--json"))
    version = description["version"]
    assert [entry["version"] for entry in description["versions"]] == [version]
    output = " ".join(run_cli("inspect", model_directory).split())
    for expected in (version, "price number", "request_id is a row id", "table.npy"):
        assert expected in output


def test_inspect_rejects_directory_without_model(run_failing_cli, tmp_path):
    assert "no model" in run_failing_cli("inspect", tmp_path)
