"""Two replicas behind the real vllm-router."""

import json
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from conftest import Serve, Server
from watcher import TIMEOUT_SECONDS, direct, eventually, free_port, total

TOKENS = 6


def complete(url: str) -> str:
    body = {"prompt": "Hello", "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with direct.open(request, timeout=TIMEOUT_SECONDS) as response:
        answer = json.load(response)
    assert answer["usage"]["completion_tokens"] == TOKENS
    return str(answer["choices"][0]["text"])


def is_ready(url: str) -> bool:
    with suppress(OSError), direct.open(f"{url}/health", timeout=TIMEOUT_SECONDS):
        return True
    return False


def served(replica: Server) -> float:
    return total(replica.get("/metrics"), "stepwatch_requests_total", outcome="length")


def test_both_replicas_serve_and_no_request_fails_when_one_is_killed(serve: Serve, tmp_path: Path) -> None:
    survivor = serve("--threads", 1)
    victim = serve("--threads", 1)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = ["vllm-router", "--worker-urls", survivor.url, victim.url, "--policy", "round_robin"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--worker-startup-check-interval", "1"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    with (tmp_path / "router.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as router:
        try:
            eventually(lambda: is_ready(url))
            answers = [complete(url) for _ in range(6)]
            eventually(lambda: (served(survivor), served(victim)), lambda counts: counts == (3, 3))

            with ThreadPoolExecutor(4) as pool:
                in_flight = pool.map(complete, [url] * 24)
                answers.append(next(in_flight))
                victim.process.kill()
                answers += in_flight

            victim.process.wait()
            before = served(survivor)
            answers += [complete(url) for _ in range(6)]
            eventually(lambda: served(survivor) >= before + 6)
        finally:
            router.kill()
    assert len(answers) == 36
    assert all(answers)
