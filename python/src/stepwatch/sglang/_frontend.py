"""Requests' arrivals, streamed tokens and ends, from SGLang's tokenizer manager."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Any

from .._requests import Frontend, Outcome
from . import _metadata
from ._engine import Instrument, context, identity

MODULE = "sglang.srt.managers.tokenizer_manager"
# The attribute of SGLang's request that holds its `_Prompt`. The copies that SGLang makes for choices inherit it.
PROMPT = "stepwatch_prompt"
MAX_TEXT_LENGTH = 512


def install() -> None:
    def attach(manager: Any) -> None:
        parallel = context().get_parallel()
        frontends = [Frontend(**identity(parallel, replica)) for replica in range(parallel.num_dp_ranks)]
        FrontendWatch(manager, frontends).attach()

    requests = Instrument("requests")
    manager = requests.find(f"{MODULE}:TokenizerManager")
    # The dispatcher keeps the method that takes aborts, so that must be wrapped first.
    requests.watch(manager, "init_request_dispatcher", before=attach)


@dataclass(slots=True)
class _Prompt:
    """`arrival` has arguments for `Frontend.arrived`. `unsent` has the key of each choice that is yet to be sent."""

    arrival: dict[str, Any]
    unsent: list[str] = field(default_factory=list)
    has_choices: bool = False

    @property
    def is_submitted(self) -> bool:
        return "submitted" in self.arrival

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """SGLang can pickle requests into a dump, which must load without this package."""
        return type(None), ()


@dataclass(slots=True)
class _Sequence:
    """One of the scheduler's requests. It has no key if it only caches the prompt for the choices that follow."""

    prompt: _Prompt
    key: str | None
    streams: bool
    tokens: int = 0


def outcome_of(finish_reason: Mapping[str, Any] | None, has_tokens: bool) -> Outcome:
    """SGLang calls every early end an abort, and tells them apart by the HTTP status."""
    reason = finish_reason or {"type": "abort"}
    if reason["type"] != "abort":
        return "length" if reason["type"] == "length" else "stop"
    status = reason.get("status_code")
    if status is None:
        return "cancelled"
    if status in (429, 503) and not has_tokens:
        return "rejected"
    return "invalid" if status < 500 else "error"


class FrontendWatch:
    """There is a frontend for each replica.

    With several, a later process chooses a request's replica, so that replica's scheduler reports the arrival.
    """

    def __init__(self, manager: Any, frontends: Sequence[Frontend]) -> None:
        self._manager = manager
        self._frontends = frontends
        self._has_replicas = len(frontends) > 1
        self._sequences: dict[str, _Sequence] = {}
        self._client_fields = Instrument("ids, tiers and trace contexts")

    def attach(self) -> None:
        # One instrument covers all the hooks, because a request with unreported tokens or end would miss its SLO.
        requests = Instrument("requests", on_failure=self._close)
        requests.watch(self._manager, "generate_request", before=self._received)
        requests.watch(self._manager, "_init_req_state", after=self._registered)
        requests.watch(self._manager, "_send_one_request", before=self._sending)
        requests.watch(self._manager, "_send_batch_request", before=self._sending_batch)
        requests.watch(self._manager, "_handle_batch_output", before=self._answered)
        requests.watch(self._manager, "_release_req_states_on_failure", before=self._failed)
        requests.watch(self._manager, "_handle_abort_req", before=self._aborted)
        stops = Instrument("orderly stops")
        stops.watch(stops.find(f"{MODULE}:SignalHandler"), "sigterm_handler", before=self._stopping)

    def _stopping(self, *_: Any, **__: Any) -> None:
        for frontend in self._frontends:
            frontend.stopping()

    def _close(self) -> None:
        for frontend in self._frontends:
            frontend.close()

    def _received(self, obj: Any, request: Any = None, *_: Any, **__: Any) -> None:
        # SGLang leaves its health checks out of its own metrics in this way.
        if obj.log_metrics:
            setattr(obj, PROMPT, _Prompt(self._client_fields.run(_client_fields, obj, request) or {}))

    def _registered(self, _result: None, obj: Any, *_: Any, **__: Any) -> None:
        """SGLang has now drawn the ids, and split a batch into its prompts."""
        whole = getattr(obj, PROMPT, None)
        if whole is None or "at" in whole.arrival:
            return
        rids = [obj.rid] if obj.is_single else obj.rid[: obj.batch_size]
        states = [self._manager.rid_to_state[rid] for rid in rids]
        choices = getattr(obj, "parallel_sample_num", 1)
        # SGLang reads `perf_counter`, which is the monotonic clock.
        at = round(states[0].time_stats.created_time * 1e9)
        # The reply to a request for several choices has an id that is drawn only after their prefill.
        shared = {"id": rids[0], "response_id": rids[0] if choices == 1 else None, "at": at}
        for rid, state in zip(rids, states):
            keys = [rid] if choices == 1 else [f"{rid}/{choice}" for choice in range(choices)]
            setattr(state.obj, PROMPT, _Prompt(shared | whole.arrival, keys, has_choices=choices > 1))

    def _sending_batch(self, tokenized_objs: Sequence[Any], *_: Any, **__: Any) -> None:
        for tokenized in tokenized_objs:
            self._sending(tokenized)

    def _sending(self, tokenized_obj: Any, *_: Any, **__: Any) -> None:
        state = self._manager.rid_to_state.get(tokenized_obj.rid)
        prompt = getattr(state and state.obj, PROMPT, None)
        if prompt is None or not prompt.unsent:
            return
        # For several choices, SGLang first sends a request that only puts their prompt in the cache.
        only_caches = prompt.has_choices and not prompt.is_submitted
        if not prompt.is_submitted:
            prompt.arrival |= {"prompt_tokens": len(tokenized_obj.input_ids or ()), "submitted": monotonic_ns()}
            if not self._has_replicas:
                self._report_arrivals(prompt)
        key = None if only_caches else prompt.unsent.pop(0)
        self._sequences[tokenized_obj.rid] = _Sequence(prompt, key, getattr(state.obj, "stream", False))
        if self._has_replicas:
            if key is not None:
                _metadata.attach(tokenized_obj, [key], prompt.arrival)
        elif prompt.has_choices:
            _metadata.attach(tokenized_obj, prompt.unsent if key is None else [key])

    def _answered(self, recv_obj: Any, *_: Any, **__: Any) -> None:
        now = monotonic_ns()
        # An embedding has no tokens.
        counts = getattr(recv_obj, "completion_tokens", None) or []
        streamed: list[str] = []
        for index, rid in enumerate(recv_obj.rids if counts else ()):
            sequence = self._sequences.get(rid)
            if sequence is None or sequence.key is None:
                continue
            # The tokens of other requests come here 50 at a time, so the scheduler reports those.
            if sequence.streams:
                streamed += [sequence.key] * (counts[index] - sequence.tokens)
            sequence.tokens = counts[index]
        # A message is from one replica.
        replicas = getattr(recv_obj, "dp_ranks", None) if self._has_replicas else None
        frontends = [self._frontends[replicas[0]]] if replicas else self._frontends
        for frontend in frontends:
            frontend.tokens(streamed, at=now)
        for rid, finish_reason in zip(recv_obj.rids, recv_obj.finished_reasons):
            if finish_reason is not None:
                self._finish(rid, finish_reason, frontends)

    def _aborted(self, recv_obj: Any, *_: Any, **__: Any) -> None:
        # An abort does not say which replica had the request. The watcher ignores its end on the others.
        self._finish(recv_obj.rid, recv_obj.finished_reason, self._frontends)

    def _finish(self, rid: str, finish_reason: Mapping[str, Any] | None, frontends: Sequence[Frontend]) -> None:
        sequence = self._sequences.get(rid)
        if sequence is not None:
            self._end(rid, outcome_of(finish_reason, has_tokens=sequence.tokens > 0), frontends)

    def _end(self, rid: str, outcome: Outcome, frontends: Sequence[Frontend]) -> None:
        sequence = self._sequences.pop(rid, None)
        if sequence is None:
            return
        if sequence.key is not None:
            for frontend in frontends:
                frontend.ended(sequence.key, outcome)
        elif outcome not in ("stop", "length"):
            self._end_unsent(sequence.prompt, outcome)

    def _failed(self, request_states: Mapping[str, Any], *_: Any, **__: Any) -> None:
        """The request's handler has raised. SGLang aborts what it had sent, so that ends in the usual way."""
        error = sys.exc_info()[1]
        for rid, state in request_states.items():
            prompt = getattr(state.obj, PROMPT, None)
            if prompt is None:
                continue
            outcome: Outcome = "error" if isinstance(error, Exception) else "cancelled"
            # SGLang raises this both for a bad request and, once that is sent, for a client that has left.
            if isinstance(error, ValueError):
                outcome = "cancelled" if prompt.is_submitted else "invalid"
            self._end_unsent(prompt, outcome)
            if not state.dispatched and self._manager.rid_to_state.get(rid) is state:
                self._end(rid, outcome, self._frontends)

    def _end_unsent(self, prompt: _Prompt, outcome: Outcome) -> None:
        """No replica has had these choices, so they count on the first."""
        if self._has_replicas or not prompt.is_submitted:
            self._report_arrivals(prompt)
        for key in prompt.unsent:
            self._frontends[0].ended(key, outcome)
        prompt.unsent.clear()

    def _report_arrivals(self, prompt: _Prompt) -> None:
        for key in prompt.unsent:
            self._frontends[0].arrived(key, **prompt.arrival)


def _client_fields(obj: Any, request: Any) -> dict[str, str]:
    """`request` is Starlette's, or None without the HTTP server."""
    headers = {} if request is None else request.headers
    # SGLang's own types drop `service_tier`, but Starlette keeps the body that they were read from.
    body = getattr(request, "_json", None)
    fields = {
        "id": headers.get("x-request-id") or obj.rid,
        "tier": body.get("service_tier") if isinstance(body, dict) else None,
        "traceparent": headers.get("traceparent"),
        "tracestate": headers.get("tracestate"),
    }
    return {name: text for name, text in fields.items() if isinstance(text, str) and len(text) <= MAX_TEXT_LENGTH}
