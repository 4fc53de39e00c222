"""The exposition, rules and dashboard, against a real Prometheus."""

import json
import math
import re
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from conftest import TIMEOUT_SECONDS, Serve
from traffic import complete, under_load

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CONFIG = DEPLOY / "prometheus" / "prometheus.yml"
RULE_FILES = [CONFIG.parent / name for name in yaml.safe_load(CONFIG.read_text())["rule_files"]]
GROUPS = [group for file in RULE_FILES for group in yaml.safe_load(file.read_text())["groups"]]
RULES = [rule for group in GROUPS for rule in group["rules"]]
ALERTS = [rule for rule in RULES if "alert" in rule]
DASHBOARD = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())
PANEL_QUERIES: list[str] = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
VARIABLES = {"$__rate_interval": "1m", "$job": "stepwatch", "$instance": ".*", "$kind": "decode"}
# Only a watcher has the first two, and the others need a peer.
NOT_OF_ONE_SERVER = {
    "stepwatch_engine_up",
    "stepwatch_engine_starting",
    "shape:stepwatch_peer_seconds:increase5m",
    "replica:stepwatch_slowdown:ratio5m",
}

Query = Callable[[str], list[dict[str, str]]]


def promtool(*arguments: str | Path, text: str | None = None) -> None:
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@contextmanager
def prometheus(folder: Path, *urls: str) -> Iterator[Query]:
    """Runs the shipped config, with these targets and shorter intervals."""
    config = yaml.safe_load(CONFIG.read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(file) for file in RULE_FILES]
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [url.removeprefix("http://") for url in urls]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    process = subprocess.Popen(["prometheus", *flags, "--log.level=warn"], cwd=folder)

    def query(expression: str) -> list[dict[str, str]]:
        """The labels of the results that are numbers; none while Prometheus starts."""
        assert process.poll() is None
        url = f"http://{address}/api/v1/query?" + urllib.parse.urlencode({"query": expression})
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                results = json.load(response)["data"]["result"]
        except urllib.error.HTTPError as error:
            assert error.code == 503, f"{expression}: {error.read()!r}"
            return []
        except urllib.error.URLError:
            return []
        return [result["metric"] for result in results if math.isfinite(float(result["value"][1]))]

    try:
        yield query
    finally:
        process.kill()
        process.wait()


def wait_for_data(query: Query, expressions: list[str]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while expressions := [expression for expression in expressions if not query(expression)]:
        assert time.monotonic() < deadline, expressions
        time.sleep(1)


def selectors(expression: str) -> list[str]:
    """Each metric that `expression` reads, with its label matchers."""
    return re.findall(r"[\w:]*stepwatch_[\w:]+(?:\{[^}]*\})?", expression)


def shipped_queries() -> Iterator[str]:
    # An alert has data only while it fires, and an `or` hides an operand that has none.
    read = {series for rule in RULES for series in selectors(rule["expr"])}
    yield from (read | {rule["record"] for rule in RULES if "record" in rule}) - NOT_OF_ONE_SERVER

    queries = list(PANEL_QUERIES)
    for variable in DASHBOARD["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            queries.append(f'count by ({match[2]}) ({match[1]}) and on ({match[2]}) up{{{match[2]}!=""}}')
    for query in queries:
        yield re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], query)


def test_the_config_is_valid_and_the_alerts_fire_when_they_should() -> None:
    promtool("check", "config", CONFIG)
    promtool("test", "rules", Path(__file__).with_name("alert_cases.yml"))


def test_the_operator_gets_the_same_rules() -> None:
    resource: dict[str, Any] = yaml.safe_load((DEPLOY / "prometheus-rule.yaml").read_text())
    assert resource["kind"] == "PrometheusRule"
    assert resource["spec"] == {"groups": GROUPS}


def test_each_alert_links_to_its_own_section_of_the_runbook() -> None:
    headings = re.findall(r"^### (\w+)$", (ROOT / "docs" / "runbook.md").read_text(), re.MULTILINE)
    sections = {heading: f"docs/runbook.md#{heading.lower()}" for heading in headings}
    assert {alert["alert"]: alert["annotations"]["runbook_url"] for alert in ALERTS} == sections


def test_every_series_of_the_dashboard_is_of_the_chosen_job() -> None:
    """A cluster can scrape a pod under two jobs, and a sum over both is double."""
    assert all(selectors(query) for query in PANEL_QUERIES)
    assert not [series for query in PANEL_QUERIES for series in selectors(query) if 'job="$job"' not in series]


def test_a_fresh_and_a_used_server_pass_promtool(serve: Serve) -> None:
    server = serve("--tp", 2, "--slo", "ttft<500ms@99%,ttft<2s@99.9%", "--served-model-name", 'a "b" \\ é')
    promtool("check", "metrics", text=server.get("/metrics"))
    complete(server, 5)
    promtool("check", "metrics", text=server.get("/metrics"))


def test_every_rule_and_panel_has_data_and_incidents_raise_their_alerts(serve: Serve, tmp_path: Path) -> None:
    fault = "slow,rank=1,phase=mlp,us=10000"
    slos = "itl<5ms@99%,ttft<100s@99%,ttft<1ms@99%"
    server = serve("--tp", 2, "--inject", fault, "--slo", slos, "--vllm-metrics")
    expected = [
        *shipped_queries(),
        'vllm:num_requests_waiting{model_name!=""}',
        'ALERTS{alertname="StepwatchFastBurn", slo="itl", alertstate="firing"}',
        'ALERTS{alertname="StepwatchFastBurn", slo="ttft<1ms@99%", alertstate="firing"}',
        'ALERTS{alertname="StepwatchStraggler", rank="1"}',
    ]
    assert len(expected) > 60
    with prometheus(tmp_path, server.url) as query:
        with under_load(server):
            wait_for_data(query, expected)
        assert not query('ALERTS{slo="ttft"} or ALERTS{rank="0"} or ALERTS{alertname=~".*(Restarted|CrashLoop)"}')

        server.process.kill()
        server.process.wait()
        wait_for_data(query, ['ALERTS{alertname="StepwatchTargetDown"}'])
        serve(port=server.port)
        wait_for_data(query, ['ALERTS{alertname="StepwatchProcessRestarted", alertstate="firing"}'])
