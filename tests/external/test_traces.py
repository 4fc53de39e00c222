"""The spans that the binary sends, as a collector decodes them."""

import json
import re
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import pytest
from collector import Collector, as_dict
from conftest import TIMEOUT_SECONDS, Server
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

Serve = Callable[..., Server]

TRACE = "0af7000000000000000000000000319c"
PARENT = "00ad6b7100000331"
MARKER = "xyzzyplugh"
NOT_BEFORE_EXIT = {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}
AT_ONCE = {"OTEL_BSP_SCHEDULE_DELAY": "10"}


@pytest.fixture
def collector() -> Iterator[Collector]:
    with Collector() as running:
        yield running


def to(url: str) -> dict[str, str]:
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": url}


def ask(server: Server, request_id: str, headers: dict[str, str] | None = None, **fields: Any) -> str:
    """The reply's body, whatever its status."""
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    body = json.dumps({"prompt": "a", "max_tokens": 3, "ignore_eos": True} | fields).encode()
    request = urllib.request.Request(server.url + path, body, {"X-Request-Id": request_id} | (headers or {}))
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        return error.read().decode()


def wait_until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stop(server: Server) -> None:
    server.process.terminate()
    assert server.process.wait(TIMEOUT_SECONDS) == 0


def dropped(server: Server) -> int:
    return int(re.findall(r"^stepwatch_spans_dropped_total (\d+)", server.get("/metrics"), re.MULTILINE)[0])


def test_a_request_is_one_span_under_its_caller_sent_by_the_exit(serve: Serve, collector: Collector) -> None:
    env = to(collector.url) | NOT_BEFORE_EXIT | {"OTEL_EXPORTER_OTLP_HEADERS": "x-key=a%20b"}
    server = serve("--served-model-name", "tiny", "--slo", "ttft<1us@99%", env=env)
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "one=1,two=2"}
    sent_ns = time.time_ns()
    answer = json.loads(ask(server, "three", headers, messages=[{"role": "user", "content": "a"}], n=3))
    wait_until(lambda: json.loads(server.get("/debug/requests/three"))["outcome"] != "running")
    record = json.loads(server.get("/debug/requests/three"))
    stop(server)

    (export,) = collector.exports
    assert export.path == "/v1/traces"
    assert export.headers["Content-Type"] == "application/x-protobuf"
    assert export.headers["x-key"] == "a b"
    assert as_dict(collector.resources()[0].resource.attributes)["service.name"] == "stepwatch"
    (span,) = collector.spans().values()
    assert [span.name, span.kind, span.status.code] == ["chat tiny", Span.SPAN_KIND_SERVER, Status.STATUS_CODE_UNSET]
    assert [span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state] == [TRACE, PARENT, "one=1,two=2"]

    assert sent_ns // 1000 <= span.start_time_unix_nano // 1000
    assert span.start_time_unix_nano == round(datetime.fromisoformat(record["arrived"]).timestamp() * 1e6) * 1000
    assert span.end_time_unix_nano - span.start_time_unix_nano == record["e2e_ns"]
    events = [(event.name, event.time_unix_nano - span.start_time_unix_nano) for event in span.events]
    assert events == [("first_token", record["ttft_ns"])]

    attributes = as_dict(span.attributes)
    assert {key: value for key, value in attributes.items() if not key.startswith("stepwatch.")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "stepwatch",
        "gen_ai.request.model": "tiny",
        "gen_ai.request.choice.count": 3,
        "gen_ai.request.max_tokens": 3,
        "gen_ai.response.id": answer["id"],
        "gen_ai.response.model": "tiny",
        "gen_ai.response.finish_reasons": ["length"] * 3,
        "gen_ai.usage.input_tokens": answer["usage"]["prompt_tokens"],
        "gen_ai.usage.cache_read.input_tokens": answer["usage"]["prompt_tokens_details"]["cached_tokens"],
        "gen_ai.usage.output_tokens": 9,
    }
    parts = {key: ns for key, ns in attributes.items() if key.startswith("stepwatch.part.")}
    assert parts == {f"stepwatch.part.{part}_ns": ns for part, ns in record["parts"].items() if ns}
    assert attributes["stepwatch.missed"] == ["ttft"]
    for key in ("outcome", "cause", "explanation", "ttft_ns", "max_itl_ns"):
        assert attributes[f"stepwatch.{key}"] == record[key]


def test_headers_decide_the_trace_which_the_access_log_names_and_no_text_leaves(
    serve: Serve, collector: Collector, tmp_path: Path
) -> None:
    access_log = tmp_path / "access.jsonl"
    env = to(collector.url) | NOT_BEFORE_EXIT | {"OTEL_SERVICE_NAME": "llm", "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
    server = serve("--access-log", access_log, env=env)
    ask(server, "unsampled", {"traceparent": f"00-{TRACE}-{PARENT}-00"})
    ask(server, "malformed", {"traceparent": f"00-{TRACE}-{PARENT[2:]}-01", "tracestate": "one=1"})
    ask(server, "streamed", prompt=MARKER, stop=MARKER, user=MARKER, stream=True)
    assert MARKER in ask(server, "invalid", model=MARKER)
    stop(server)

    spans = collector.spans()
    assert set(spans) == {"malformed", "streamed", "invalid"}
    assert [spans["malformed"].parent_span_id, spans["malformed"].trace_state] == [b"", ""]
    traces = {line["id"]: line["trace_id"] for line in map(json.loads, access_log.read_text().splitlines())}
    assert traces == {"unsampled": TRACE} | {name: span.trace_id.hex() for name, span in spans.items()}
    assert len(set(traces.values())) == 4

    streamed = as_dict(spans["streamed"].attributes)
    assert [streamed["gen_ai.operation.name"], streamed["gen_ai.request.stream"]] == ["text_completion", True]
    assert streamed["gen_ai.response.time_to_first_chunk"] == pytest.approx(streamed["stepwatch.ttft_ns"] / 1e9)
    assert as_dict(spans["invalid"].attributes)["error.type"] == "invalid"
    assert spans["invalid"].status.code == Status.STATUS_CODE_UNSET

    (export,) = collector.exports
    assert export.headers["Content-Encoding"] == "gzip"
    assert as_dict(collector.resources()[0].resource.attributes)["service.name"] == "llm"
    assert MARKER.encode() not in export.body + access_log.read_bytes() + server.log.read_bytes()


def test_a_request_that_the_engine_fails_is_an_error_sent_before_the_server_dies(
    serve: Serve, collector: Collector
) -> None:
    flags = ["--inject", "panic,rank=0,step=1", "--max-restarts", "0", "--exit-grace", "1s"]
    server = serve(*flags, env=to(collector.url) | NOT_BEFORE_EXIT)
    ask(server, "failed")
    assert server.process.wait(TIMEOUT_SECONDS) != 0
    span = collector.spans()["failed"]
    assert [span.status.code, as_dict(span.attributes)["error.type"]] == [Status.STATUS_CODE_ERROR, "error"]


@pytest.mark.parametrize(
    ("variable", "value", "complaints"),
    [("OTEL_SDK_DISABLED", "true", 0), ("OTEL_TRACES_EXPORTER", "none", 0), ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", 1)],
)
def test_traces_that_are_off_or_cannot_be_sent_leave_the_collector_alone(
    serve: Serve, collector: Collector, variable: str, value: str, complaints: int
) -> None:
    server = serve(env=to(collector.url) | {variable: value})
    assert "choices" in ask(server, "one")
    stop(server)
    assert not collector.contacted.is_set()
    assert server.log.read_text().count(f"no traces will be sent: {variable} is") == complaints


def test_a_dead_collector_is_mentioned_once_and_its_spans_are_counted(serve: Serve) -> None:
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{not_listening.getsockname()[1]}"
        server = serve(env=to(f"http://user:{MARKER}@{host}") | AT_ONCE)
        for count in (1, 2):
            assert "choices" in ask(server, str(count))
            wait_until(lambda: dropped(server) == count)  # noqa: B023
        stop(server)
    log = server.log.read_text()
    assert log.count(f"cannot send spans to {host}") == 1
    assert "refused" in log
    assert MARKER not in log


def test_spans_flow_again_once_the_collector_takes_them(serve: Serve, collector: Collector) -> None:
    collector.status = 401
    server = serve(env=to(collector.url) | AT_ONCE)
    ask(server, "lost")
    wait_until(lambda: dropped(server) == 1 and "it answered 401" in server.log.read_text())
    collector.status = 200
    ask(server, "kept")
    wait_until(collector.spans)
    assert set(collector.spans()) == {"kept"}


def test_a_hanging_collector_holds_up_neither_requests_nor_the_exit(serve: Serve, collector: Collector) -> None:
    collector.answering.clear()
    limits = {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600000", "OTEL_BSP_MAX_QUEUE_SIZE": "4"}
    server = serve(env=to(collector.url) | AT_ONCE | limits)
    ask(server, "stuck")
    assert collector.contacted.wait(TIMEOUT_SECONDS)
    for count in range(10):
        assert "choices" in ask(server, str(count))
    wait_until(lambda: dropped(server) == 6)
    stop(server)
    assert server.log.read_text().count("did not take the last spans within 1s") == 1


def test_https_needs_a_certificate_that_is_trusted(serve: Serve, tmp_path: Path) -> None:
    certificate = tmp_path / "certificate.pem"
    key = tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=collector"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*request.split(), *extensions.split(), "-out", certificate, "-keyout", key], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Collector(tls) as collector:
        doubting = serve(env=to(collector.url) | AT_ONCE)
        trusting = serve(env=to(collector.url) | AT_ONCE | {"SSL_CERT_FILE": str(certificate)})
        ask(doubting, "doubting")
        ask(trusting, "trusting")
        wait_until(lambda: dropped(doubting) == 1 and collector.spans())
        assert set(collector.spans()) == {"trusting"}
