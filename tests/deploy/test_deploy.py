"""Consistency of the deployment files with the service, which deploy/check does not validate."""

import re
from pathlib import Path

import pytest
import yaml

from clickodds_service.observability.prometheus import render_prometheus_text
from clickodds_service.settings import Settings

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SUFFIXES = {"counter": [""], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}


def read_yaml(name):
    return yaml.safe_load((DEPLOY / name).read_text())


@pytest.fixture(scope="module")
def metric_types():
    return dict(
        re.findall(r"^# TYPE (\w+) (\w+)$", render_prometheus_text({}).decode(), re.MULTILINE)
    )


@pytest.mark.parametrize("name", ["grafana/dashboards/clickodds.json", "prometheus/alerts.yaml"])
def test_referenced_metrics_are_exported(metric_types, name):
    exported = {
        family + suffix for family, kind in metric_types.items() for suffix in SUFFIXES[kind]
    }
    referenced = set(re.findall(r"(?<!:)\bclickodds_\w+", (DEPLOY / name).read_text()))
    assert referenced
    assert referenced <= exported


def test_every_metric_and_alert_is_documented(metric_types):
    page = (ROOT / "docs/guides/monitoring.md").read_text()
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus/alerts.yaml").read_text())
    names = [family.removeprefix("clickodds_") for family in metric_types] + alerts
    assert [name for name in names if f"`{name}`" not in page] == []


def test_every_alert_has_a_firing_test_case():
    groups = read_yaml("prometheus/alerts.yaml")["groups"]
    tests = read_yaml("prometheus/alerts.test.yaml")["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"] if case["exp_alerts"]]
    alerts = {rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule}
    assert alerts == {case["alertname"] for case in cases}


@pytest.mark.parametrize("name", ["../Dockerfile", "compose.yaml", "kubernetes/deployment.yaml"])
def test_environment_variables_are_settings(name):
    referenced = set(re.findall(r"CLICKODDS_(\w+)", (DEPLOY / name).read_text()))
    assert referenced
    assert {variable.lower() for variable in referenced} <= Settings.model_fields.keys()


def test_compose_binds_loopback_only_and_has_no_default_password():
    services = read_yaml("compose.yaml")["services"].values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert {port.partition(":")[0] for port in ports} == {"127.0.0.1"}
    expansion_operators = re.findall(
        r"\$\{\w+(?:PASSWORD|TOKEN)(..)", (DEPLOY / "compose.yaml").read_text()
    )
    assert set(expansion_operators) == {":?"}


def test_build_context_includes_all_copied_paths():
    copied = re.findall(
        r"^COPY (?!--from)(?:--\S+ )?(.+) \S+$", (ROOT / "Dockerfile").read_text(), re.M
    )
    allowed = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M)
    assert copied
    for source in " ".join(copied).split():
        assert (ROOT / source).exists()
        assert any(Path(source).is_relative_to(directory) for directory in allowed)
