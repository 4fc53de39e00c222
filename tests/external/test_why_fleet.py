"""`stepwatch why --prometheus`, against a real Prometheus."""

import json
import os
import subprocess
import threading
import urllib.error
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import yaml
from watcher import TIMEOUT_SECONDS, direct, eventually, free_port, watching

KEY = "s3cret"

# The path and the Authorization header of each request.
Seen = list[tuple[str, str | None]]


@contextmanager
def recording_server(seen: Seen, upstream: str | None = None) -> Iterator[str]:
    """Passes requests on to `upstream`, or else answers as another program's exporter."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            seen.append((self.path, self.headers["Authorization"]))
            body = direct.open(upstream + self.path).read() if upstream else b"other_metric 1\n"
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def scraping(folder: Path, urls: list[str]) -> Iterator[str]:
    """Runs a Prometheus with these targets in one job, and gives its URL."""
    job = {"job_name": "pods", "static_configs": [{"targets": [url.removeprefix("http://") for url in urls]}]}
    config = {"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags, "--log.level=warn"], cwd=folder) as process:
        try:
            yield f"http://{address}"
        finally:
            process.kill()


def targets_up(prometheus: str) -> int:
    try:
        with direct.open(f"{prometheus}/api/v1/query?query=up") as response:
            return sum(int(result["value"][1]) for result in json.load(response)["data"]["result"])
    except urllib.error.URLError:
        return 0


def why(prometheus: str) -> Any:
    command = [os.environ["STEPWATCH_BIN"], "why", "--json", "--prometheus", prometheus, "--api-key", KEY]
    return json.loads(subprocess.check_output(command, timeout=TIMEOUT_SECONDS))


def test_the_members_are_the_stepwatch_targets_and_only_they_get_the_key(tmp_path: Path) -> None:
    at_exporter: Seen = []
    at_prometheus: Seen = []
    with ExitStack() as stack:
        a, b = (stack.enter_context(watching(tmp_path / name, ["--name", name], key=KEY)) for name in "ab")
        exporter = stack.enter_context(recording_server(at_exporter))
        prometheus = stack.enter_context(scraping(tmp_path, [a.url, b.url, exporter]))
        proxy = stack.enter_context(recording_server(at_prometheus, upstream=prometheus))
        eventually(lambda: targets_up(prometheus) == 3)

        digest = why(proxy)
        assert [engine["name"] for engine in digest["engines"]] == ["a", "b"]
        assert digest["unanswered"] == []

        b.kill()
        eventually(lambda: targets_up(prometheus) == 2)
        digest = why(proxy)
        assert [source["name"] for source in digest["sources"]] == [a.url]
        assert [member["url"] for member in digest["unanswered"]] == [b.url]

    assert set(at_exporter) == {("/metrics", None)}
    assert {key for _, key in at_prometheus} == {None}
