"""Requests' arrivals, tokens and ends, from the process that faces vLLM's clients."""

import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .._environment import variable
from .._plugin.identity import inherited_run
from .._requests import Frontend, Outcome
from ._engine import INHERITED_REPLICAS, Instrument, has_replicas
from ._http import SERVING, RouteWatch

ENGINES = ("vllm.v1.engine.async_llm:AsyncLLM", "vllm.v1.engine.llm_engine:LLMEngine")
# vLLM's other reasons, and a stop string, are all a stop.
OUTCOMES: dict[str, Outcome] = {"length": "length", "abort": "cancelled", "error": "error"}

# vLLM puts a prefix before the client's X-Request-Id, and for a completion the prompt's index after it.
_WRAPPED_ID = re.compile(r"(?P<body>chatcmpl-(?P<chat>.+))|(?P<completion_body>cmpl-(?P<completion>.+))-\d+")
# The Responses API puts the number of the turn after its reply's id.
_RESPONSE_TURN = re.compile(r"(resp_.+)_\d+")
_DRAWN_ID = re.compile(r"[0-9a-f]{16}")


def install() -> None:
    def attach(_: None, engine: Any, *args: Any, **kwargs: Any) -> None:
        FrontendWatch(engine.output_processor, _replicas(engine)).attach(engine)

    for path in ENGINES:
        requests = Instrument(f"the requests of {path.partition(':')[2]}")
        requests.watch(requests.find(path), "__init__", after=attach)
    stops = Instrument("orderly stops with several API servers")
    stops.watch(stops.find("vllm.v1.utils:APIServerProcessManager"), "shutdown", before=_stopping_servers)


def _stopping_servers(*_: Any, **__: Any) -> None:
    """The parent of several API servers kills them at once, so it speaks for them. Its signal handler raises this."""
    if not isinstance(sys.exc_info()[1], SystemExit) or inherited_run() is None:
        return
    count = int(variable(INHERITED_REPLICAS) or 1)
    replicas: Sequence[int | None] = range(count) if count > 1 else [None]
    for replica in replicas:
        with Frontend(run=inherited_run(), replica=replica) as frontend:
            frontend.stopping()


def _replicas(engine: Any) -> Sequence[int | None]:
    """The numbers of the replicas that this process sends requests to."""
    if not has_replicas(engine.vllm_config):
        return [None]
    # A client whose engine is in its own process has no such list.
    own = [engine.vllm_config.parallel_config.data_parallel_index]
    return list(getattr(engine.engine_core, "engine_ranks_managed", own))


def client_ids(external_id: str) -> tuple[str, str | None]:
    """The id that the client knows best, and another that also finds the request."""
    if turn := _RESPONSE_TURN.fullmatch(external_id):
        return turn[1], None
    match = _WRAPPED_ID.fullmatch(external_id)
    if match is None:
        return external_id, None
    body = match["body"] or match["completion_body"]
    header = match["chat"] or match["completion"]
    return (body, header) if _DRAWN_ID.fullmatch(header) else (header, body)


class FrontendWatch:
    def __init__(self, processor: Any, replicas: Sequence[int | None] = (None,)) -> None:
        self._processor = processor
        self._frontends = {replica: Frontend(run=inherited_run(), replica=replica) for replica in replicas}
        self._first = self._frontends[replicas[0]]
        self._chooses_replicas = len(replicas) > 1
        self._routes = RouteWatch()
        # Each open request's reporter, which is that of its replica.
        self._open: dict[str, Frontend] = {}
        # vLLM chooses a request's replica right after adding it, and its arrival is held until then.
        self._unrouted: tuple[str, dict[str, Any]] | None = None
        self._delivered: list[str] = []
        self._states_before = 0
        self._wall_clock_offset = 0
        self._engine_has_died: Callable[[], bool] = lambda: False

    def attach(self, engine: Any) -> None:
        if hasattr(type(engine), "errored"):
            # A strong reference would keep vLLM from shutting down an engine that its user has dropped.
            reference = weakref.ref(engine)
            self._engine_has_died = lambda: getattr(reference(), "errored", False)
        if hasattr(engine, "shutdown"):
            Instrument("orderly stops").watch(engine, "shutdown", before=self._stopping)
        # One instrument covers these hooks, because a request with unreported tokens or end would miss its SLO.
        requests = Instrument("requests", on_failure=self._close)
        requests.watch(self._processor, "add_request", after=self._added)
        requests.watch(self._processor, "process_outputs", before=self._processing, after=self._processed)
        requests.watch(self._processor, "abort_requests", after=self._aborted)
        if self._chooses_replicas:
            requests.watch(engine.engine_core, "get_core_engine_for_request", after=self._routed)
        Instrument("failed requests").watch(self._processor, "propagate_error", before=self._engine_failed)
        # Only the asynchronous engine refuses requests.
        if hasattr(engine, "check_admission"):
            Instrument("rejected requests").watch(engine, "check_admission", failed=self._rejected)
        # Only the API server has loaded the routes, which are slow to import.
        if "vllm.entrypoints.serve" in sys.modules:
            routes = Instrument("tiers and trace contexts")
            self._routes.attach(routes.find(SERVING), engine, routes)

    def _stopping(self, *_: Any, **__: Any) -> None:
        # vLLM also shuts down after its engine has died.
        if not self._engine_has_died():
            for frontend in self._frontends.values():
                frontend.stopping()

    def _close(self) -> None:
        for frontend in self._frontends.values():
            frontend.close()

    def _added(self, _result: None, request: Any, *_: Any, **__: Any) -> None:
        key = request.request_id
        # Streamed input adds one request many times.
        if key in self._open or key not in self._processor.request_states:
            return
        submitted = time.monotonic_ns()
        request_id, response_id = client_ids(request.external_req_id or key)
        arrival = {
            "id": request_id,
            "response_id": response_id,
            "prompt_tokens": self._processor.request_states[key].prompt_len,
            "at": min(self._monotonic(request.arrival_time), submitted),
            "submitted": submitted,
            **self._routes.fields(request.external_req_id),
        }
        if self._chooses_replicas:
            self._unrouted = (key, arrival)
        else:
            self._arrive(self._first, key, arrival)

    def _routed(self, engine_identity: bytes, request: Any) -> None:
        if self._unrouted is None or self._unrouted[0] != request.request_id:
            return
        replica = int.from_bytes(engine_identity, "little")
        # Elastic expert parallelism adds replicas while it serves.
        if replica not in self._frontends:
            self._frontends[replica] = Frontend(run=inherited_run(), replica=replica)
        self._arrive(self._frontends[replica], *self._unrouted)
        self._unrouted = None

    def _arrive(self, frontend: Frontend, key: str, arrival: dict[str, Any]) -> None:
        self._open[key] = frontend
        frontend.arrived(key, **arrival)

    def _monotonic(self, wall_seconds: float) -> int:
        offset = time.time_ns() - time.monotonic_ns()
        # The choices of a request must share their time, so the offset moves only when the wall clock is set.
        if abs(offset - self._wall_clock_offset) > 20_000_000:
            self._wall_clock_offset = offset
        return max(round(wall_seconds * 1e9) - self._wall_clock_offset, 0)

    def _processing(self, engine_core_outputs: Any, *_: Any, **__: Any) -> None:
        # Count the tokens now, as vLLM does, before it cuts off those after a stop string.
        self._delivered = [output.request_id for output in engine_core_outputs for _token in output.new_token_ids]
        self._states_before = len(self._processor.request_states)

    def _processed(self, _result: Any, engine_core_outputs: Any, *_: Any, **__: Any) -> None:
        now = time.monotonic_ns()
        # One call has the outputs of one replica. The watcher ignores the tokens of a request that has ended.
        for key in self._delivered:
            if key in self._open:
                self._open[key].tokens(self._delivered, at=now)
                break
        states = self._processor.request_states
        if len(states) == self._states_before:
            return
        for output in engine_core_outputs:
            if output.request_id not in states:
                failed = getattr(output, "error", None) is not None
                self._end(
                    output.request_id, "error" if failed else OUTCOMES.get(str(output.finish_reason), "stop"), now
                )

    def _aborted(self, *_: Any, **__: Any) -> None:
        # When its engine dies, vLLM may abort a request before it passes the error on.
        outcome: Outcome = "error" if self._engine_has_died() else "cancelled"
        for key in self._open.keys() - self._processor.request_states.keys():
            self._end(key, outcome)

    def _engine_failed(self, *_: Any, **__: Any) -> None:
        for key in list(self._open):
            self._end(key, "error")

    def _rejected(self, _error: Exception, n: int = 1, request_id: str | None = None, *_: Any, **__: Any) -> None:
        key = request_id or f"rejected-{os.urandom(8).hex()}"
        # No replica has been chosen for it.
        self._first.arrived(key, **self._routes.fields(request_id))
        self._first.ended(key, "rejected")

    def _end(self, key: str, outcome: Outcome, at: int | None = None) -> None:
        if key in self._open:
            self._open.pop(key).ended(key, outcome, at=at)
