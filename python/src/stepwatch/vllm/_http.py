"""A request's tier and trace context, which vLLM's routes read and do not pass on to its engine."""

from collections import OrderedDict
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from ._engine import Instrument

SERVING = "vllm.entrypoints.serve.engine.serving:BaseServing"
# These are a client's text, and are kept for the latest requests only.
MAX_LENGTH = 512
MAX_REQUESTS = 4096

# Each HTTP request is handled in a task of its own.
_tier: ContextVar[object] = ContextVar("stepwatch_tier", default=None)
_trace: ContextVar[tuple[object, object]] = ContextVar("stepwatch_trace", default=(None, None))


class RouteWatch:
    def __init__(self) -> None:
        self._by_request: OrderedDict[str, dict[str, Any]] = OrderedDict()

    def attach(self, serving: object, engine: object, instrument: Instrument) -> None:
        instrument.watch(serving, "_check_model", before=_read_body)
        instrument.watch(serving, "_get_trace_headers", before=_read_headers)
        instrument.watch(engine, "generate", before=self._generating)

    def fields(self, request_id: str | None) -> dict[str, Any]:
        """Arguments for `Frontend.arrived`."""
        known = self._by_request.get(request_id or "")
        return _own_fields() if known is None else known

    def _generating(self, prompt: object, sampling_params: object, request_id: str, *_: Any, **__: Any) -> None:
        # A stream's generator is made in the handler's task, but first runs in another, which has none of its context.
        self._by_request[request_id] = _own_fields()
        self._by_request.move_to_end(request_id)
        if len(self._by_request) > MAX_REQUESTS:
            self._by_request.popitem(last=False)


def _read_body(_serving: object, request: object, *_: Any, **__: Any) -> None:
    _tier.set(getattr(request, "service_tier", None))


def _read_headers(_serving: object, headers: Mapping[str, str], *_: Any, **__: Any) -> None:
    _trace.set((headers.get("traceparent"), headers.get("tracestate")))


def _own_fields() -> dict[str, Any]:
    traceparent, tracestate = _trace.get()
    fields = {"tier": _tier.get(), "traceparent": traceparent, "tracestate": tracestate}
    return {name: text for name, text in fields.items() if isinstance(text, str) and len(text) <= MAX_LENGTH}
