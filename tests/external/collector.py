"""An OTLP/HTTP receiver on loopback, which decodes with OpenTelemetry's own protobuf classes."""

import gzip
import ssl
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span


@dataclass
class Export:
    path: str
    headers: Message
    body: bytes


def plain(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    assert kind is not None
    return [plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def as_dict(attributes: Iterable[KeyValue]) -> dict[str, Any]:
    return {attribute.key: plain(attribute.value) for attribute in attributes}


class Collector(ThreadingHTTPServer):
    """It answers with `status`, once `answering` is set, and keeps only what it answers with 200."""

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.exports: list[Export] = []
        self.status = 200
        self.contacted = threading.Event()
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.answering.set()
        self.shutdown()
        self.server_close()

    def resources(self) -> list[ResourceSpans]:
        requests = (ExportTraceServiceRequest.FromString(export.body) for export in self.exports)
        return [resource for request in requests for resource in request.resource_spans]

    def spans(self) -> dict[str, Span]:
        """By request id, of which each must have one."""
        spans = [span for resource in self.resources() for scope in resource.scope_spans for span in scope.spans]
        by_id = {as_dict(span.attributes)["stepwatch.request_id"]: span for span in spans}
        assert len(by_id) == len(spans)
        return by_id


class Handler(BaseHTTPRequestHandler):
    server: Collector

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.contacted.set()
        self.server.answering.wait()
        status = self.server.status
        if status == 200:
            self.server.exports.append(Export(self.path, self.headers, body))
        self.send_response(status)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", "0")
        self.end_headers()
