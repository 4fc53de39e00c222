"""The requests that vLLM holds back for a grammar or for KV from another machine."""

import time
from concurrent.futures import Future
from typing import Any

from .._loop import Loop
from ._engine import Instrument

# A grammar's backend is built on the thread that receives requests. A shorter use of that thread delays nobody.
MIN_BACKEND_BUILD_NS = 20_000_000
# A request that the thread receives this soon after a build was waiting for it in the socket.
MAX_RECEIVE_DELAY_NS = 50_000_000
# The frontend reads the arrival from another clock, and the watcher ignores a wait that starts before it.
ARRIVAL_MARGIN_NS = 1_000_000


class GrammarWatch:
    """These hooks run on the thread that receives requests, before the scheduler has them."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._init_started = 0
        self._last_build = (0, 0)

    def attach(self, scheduler: Any) -> None:
        waits = Instrument("waits for grammars")
        manager = waits.run(getattr, scheduler, "structured_output_manager")
        waits.watch(manager, "grammar_init", before=self._initialising, after=self._initialised, failed=self._failed)
        Instrument("the making of masks").time(manager, "grammar_bitmask", "grammar")
        others = Instrument("waits behind a grammar's backend")
        others.watch(others.find("vllm.v1.engine.core:EngineCore"), "preprocess_add_request", before=self._received)

    def _initialising(self, request: Any) -> None:
        self._init_started = time.monotonic_ns()
        if request.structured_output_request is not None:
            self._loop.blocked(request.request_id, "grammar", at=self._init_started)

    def _initialised(self, _result: None, request: Any) -> None:
        if request.structured_output_request is None:
            return
        now = time.monotonic_ns()
        if now - self._init_started >= MIN_BACKEND_BUILD_NS:
            self._last_build = (self._init_started, now)
        key = request.request_id
        grammar = request.structured_output_request._grammar
        if isinstance(grammar, Future):
            grammar.add_done_callback(lambda _: self._loop.unblocked(key))
        else:
            self._loop.unblocked(key)

    def _failed(self, _error: Exception, request: Any) -> None:
        self._loop.unblocked(request.request_id)

    def _received(self, _core: Any, request: Any) -> None:
        started, ended = self._last_build
        now = time.monotonic_ns()
        if now - ended > MAX_RECEIVE_DELAY_NS:
            return
        arrived = now - round((time.time() - request.arrival_time) * 1e9) + ARRIVAL_MARGIN_NS
        if arrived < ended:
            self._loop.blocked(request.request_id, "grammar", at=max(started, arrived))
            self._loop.unblocked(request.request_id, at=ended)


class TransferWatch:
    """The scheduler tells its connector of each load and of its end, so the queue is never scanned."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._allocated: list[Any] = []
        self._loading: set[str] = set()

    def attach(self, scheduler: Any) -> None:
        connector = getattr(scheduler, "connector", None)
        if connector is None:
            return
        transfers = Instrument("waits for KV transfers")
        transfers.watch(connector, "update_state_after_alloc", after=self._allocating)
        transfers.watch(connector, "update_connector_output", before=self._transferred)
        transfers.watch(scheduler, "schedule", after=self._scheduled)

    def _allocating(self, _result: None, request: Any, *_: Any, **__: Any) -> None:
        self._allocated.append(request)

    def _scheduled(self, *_: Any, **__: Any) -> None:
        # A request's status is set only after the connector has been told.
        for request in self._allocated:
            if request.status.name == "WAITING_FOR_REMOTE_KVS":
                self._loading.add(request.request_id)
                self._loop.blocked(request.request_id, "kv_transfer")
        self._allocated.clear()

    def _transferred(self, connector_output: Any) -> None:
        # vLLM lists a load here even if it failed or its request was aborted.
        for key in self._loading.intersection(connector_output.finished_recving or ()):
            self._loading.remove(key)
            self._loop.unblocked(key)
