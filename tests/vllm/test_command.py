"""The README's one command: `stepwatch watch -- vllm serve MODEL`."""

import json
import os
import subprocess
import urllib.request
from pathlib import Path

from watcher import Watcher, direct, free_port

from server import serving, tiny_model


def test_a_request_has_its_tier_and_a_stop_is_no_death(tmp_path: Path) -> None:
    binary = os.environ["STEPWATCH_BIN"]
    port = free_port()
    record = str(tmp_path / "record")
    launcher = [binary, "watch", f"--port={port}", "--listen=127.0.0.1:0", f"--record={record}"]
    launcher += ["--slo=chat:ttft<1ms@99%", "--step-timeout=600s", "--"]
    log = tmp_path / "log"
    with serving(log, "", ["--enforce-eager"], {}, ranks=1, model=tiny_model(tmp_path), launcher=launcher) as vllm:
        watcher = Watcher(f"http://127.0.0.1:{port}", "", vllm.process, None)
        body = {"prompt": [5, 6, 7], "max_tokens": 4, "stream": True, "service_tier": "chat"}
        headers = {"Content-Type": "application/json", "X-Request-Id": "tiered"}
        direct.open(urllib.request.Request(f"{vllm.url}/v1/completions", json.dumps(body).encode(), headers)).read()
        vllm.complete([5, 6, 7], 4, "plain")
        tiers = [watcher.ended_request(name)["tier"] for name in ("tiered", "plain")]

    assert tiers == ["chat", "default"]
    digest = json.loads(subprocess.check_output([binary, "why", "--json", "--record", record]))
    assert {event["kind"] for event in digest["events"]} - {"stall"} == {"start", "ready", "stop"}, digest["events"]
    assert "stepwatch:" not in log.read_text()
