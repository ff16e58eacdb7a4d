"""The files in deploy/, against Core's own flags and a live server."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import promql_parser
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.interface import settings_of

DEPLOY = Path(__file__).parents[2] / "deploy"
EXIT_SECONDS = 10  # what a server may take beyond its drain, to close its ranks and connections


def test_the_manifest_has_valid_flags_and_probes_and_time_to_drain(actor, monkeypatch):
    deployment, *selecting = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    template = deployment["spec"]["template"]
    pod, (container,) = template["spec"], template["spec"]["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], "secret")
    command, *arguments = container["args"]
    settings = settings_of(*arguments)
    assert (command, settings.host, settings.api_key) == ("serve", "0.0.0.0", ["secret"])

    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    service, budget = (each["spec"] for each in selecting)
    labels = template["metadata"]["labels"]
    assert service["selector"] == budget["selector"]["matchLabels"] == labels
    assert ports[service["ports"][0]["targetPort"]] == settings.port
    for kind in ("startup", "liveness", "readiness"):
        probe = container[f"{kind}Probe"]["httpGet"]
        assert ports[probe["port"]] == settings.port
        assert httpx.get(actor.url + probe["path"], timeout=120).status_code == 200  # with no key

    drain = container["lifecycle"]["preStop"]["sleep"]["seconds"] + settings.shutdown_timeout
    assert drain + EXIT_SECONDS <= pod["terminationGracePeriodSeconds"]


def test_the_unit_takes_its_settings_from_variables_and_has_time_to_drain(monkeypatch):
    def values(key):
        return re.findall(rf"^{key}=(.*)", (DEPLOY / "core.service").read_text(), re.M)

    (start,), (stop_seconds,) = values("ExecStart"), values("TimeoutStopSec")
    _, command, *arguments = shlex.split(start)
    for line in [*values("Environment"), "CORE_MODEL=some/model"]:
        monkeypatch.setenv(*line.split("="))
    settings = settings_of(*arguments)
    assert (command, settings.model, settings.shutdown_timeout) == ("serve", "some/model", 120)
    assert settings.shutdown_timeout + EXIT_SECONDS <= int(stop_seconds)
    monkeypatch.setenv("CORE_SHUTDOWN_TIMEOUT", "5")  # as the environment file may
    assert settings_of(*arguments).shutdown_timeout == 5


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    text = (DEPLOY / "core.service").read_text().replace("/opt/core", sys.prefix)
    (unit := tmp_path / "core.service").write_text(text)
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "core.service" not in done.stderr  # a key that it does not know is only a warning


def test_the_dashboard_names_only_metrics_and_labels_that_a_live_server_has(http):
    http.get("/version")  # so that there is a response to count
    families = text_string_to_metric_families(http.get("/metrics").text)
    # Prometheus adds `instance`.
    live = {s.name: {*s.labels, "instance"} for family in families for s in family.samples}
    dashboard = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
    uses = [
        (target["expr"], re.findall(r"{{(\w+)}}", target["legendFormat"]))
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]
    for variable in dashboard["templating"]["list"][1:]:
        query, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        uses.append((query, [label]))

    for query, shown in uses:
        selectors = [*selectors_in(promql_parser.parse(re.sub(r"\$__\w+", "1m", query)))]
        assert selectors, query
        for selector in selectors:
            matched = [matcher.name for matcher in selector.matchers.matchers]
            grouped = re.findall(r"by \((\w+)\)", query)
            assert {*matched, *grouped, *shown} <= live[selector.name], query


def selectors_in(node):
    match node:
        case promql_parser.VectorSelector():
            yield node
        case promql_parser.MatrixSelector():
            yield node.vector_selector
        case promql_parser.BinaryExpr():
            yield from (*selectors_in(node.lhs), *selectors_in(node.rhs))
        case promql_parser.Call():
            yield from (each for argument in node.args for each in selectors_in(argument))
        case promql_parser.AggregateExpr() | promql_parser.ParenExpr():
            yield from selectors_in(node.expr)
        case _:
            assert isinstance(node, promql_parser.NumberLiteral)
