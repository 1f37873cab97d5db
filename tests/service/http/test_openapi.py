"""Fuzz every route with schemathesis, using requests that are valid and invalid per OpenAPI."""

import json
import subprocess
from pathlib import Path

from clickodds.schema.openrtb.mapping import RequestMapping
from tests.support.processes import CLICKODDS, TOKEN, Server
from tests.support.random_model import SCHEMA, add_version

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
)
MAPPING = RequestMapping(columns={"slotwidth": "imp.banner.w", "slotprice": ["imp.bidfloor", "=0"]})


def test_fuzzed_requests_return_no_5xx_and_responses_match_the_schema(tmp_path):
    schema = SCHEMA.model_copy(update={"openrtb": MAPPING})
    versions = [add_version(tmp_path / "ctr", seed, schema=schema) for seed in range(2)]
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.name" = "ctr"\n"path.version" = "{versions[1]}"\n'
    )
    with Server(tmp_path / "ctr") as server:
        document = server.get("/openapi.json").json()
        for path in ("/v1/openrtb", "/v1/models/ctr/openrtb"):
            content = document["paths"][path]["post"]["requestBody"]["content"]
            # An expired tmax correctly returns 503.
            del content["application/json"]["schema"]["properties"]["tmax"]
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        command = [
            Path(CLICKODDS).with_name("schemathesis"),
            *("run", "openapi.json", "--url", server.url),
            *("--header", f"Authorization: Bearer {TOKEN}", "--checks", ",".join(CHECKS)),
            *("--phases", "examples,fuzzing", "--max-examples", "10", "--seed", "1"),
            *("--generation-database", "none", "--suppress-health-check", "all", "--no-shrink"),
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stdout + result.stderr
        assert f"Tested: {sum(map(len, document['paths'].values()))}\n" in result.stdout
        for route in ("predict", "predict/batch", "rank", "openrtb", "infer"):
            assert server.get_metric("requests_total", route=route, status="200")
