"""A request's tier and trace context, which vLLM's routes read and do not pass on to its engine."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from ._hooks import Instrument

SERVING = "vllm.entrypoints.serve.engine.serving:BaseServing"
# These are a client's text, and a report has a limit on its length.
MAX_LENGTH = 512

# Each HTTP request has a task of its own, whose context the tasks that it starts inherit.
_tier: ContextVar[object] = ContextVar("stepwatch_tier", default=None)
_trace: ContextVar[tuple[object, object]] = ContextVar("stepwatch_trace", default=(None, None))


def watch_routes(serving: object, instrument: Instrument) -> None:
    def read_body(_serving: object, request: object, *_: Any, **__: Any) -> None:
        _tier.set(getattr(request, "service_tier", None))

    def read_headers(_serving: object, headers: Mapping[str, str], *_: Any, **__: Any) -> None:
        _trace.set((headers.get("traceparent"), headers.get("tracestate")))

    instrument.watch(serving, "_check_model", before=read_body)
    instrument.watch(serving, "_get_trace_headers", before=read_headers)


def request_fields() -> dict[str, Any]:
    """Those of the HTTP request that this task serves, as arguments of `Frontend.arrived`."""
    traceparent, tracestate = _trace.get()
    fields = {"tier": _tier.get(), "traceparent": traceparent, "tracestate": tracestate}
    return {name: text for name, text in fields.items() if isinstance(text, str) and len(text) <= MAX_LENGTH}
