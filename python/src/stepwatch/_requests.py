"""Request events, reported by the loop or by a process that faces clients."""

from collections.abc import Iterable, Sequence
from time import monotonic_ns
from typing import Literal

from ._cache_misses import CacheMisses, UncachedReason
from ._reporter import Reporter
from ._wire import Fields

Outcome = Literal["stop", "length", "cancelled", "rejected", "invalid", "error"]
# The engine's own key for one sequence, unique among those that are open.
Key = str | int


class RequestReporter(Reporter):
    """Any thread may call these. Times are readings of `time.monotonic_ns()`, and `at` is now by default."""

    def __init__(self, hello: Fields, engine: str | None) -> None:
        super().__init__(hello, engine)
        self._cache_misses: CacheMisses | None = None

    def arrived(
        self,
        request: Key,
        *,
        id: str | None = None,
        response_id: str | None = None,
        prompt_tokens: int | None = None,
        at: int | None = None,
        submitted: int | None = None,
        tier: str | None = None,
        traceparent: str | None = None,
        tracestate: str | None = None,
    ) -> None:
        """`id` is what the client knows it by. `submitted` is when it had been read and tokenised.

        `tier` names the SLOs that apply to it, and the last two are its W3C Trace Context headers.
        """
        fields = {
            "request": request,
            "id": id,
            "response_id": response_id,
            "prompt_tokens": prompt_tokens,
            "submitted": submitted,
            "tier": tier,
            "traceparent": traceparent,
            "tracestate": tracestate,
        }
        self._report("arrived", fields, at)

    def blocked(self, request: Key, part: Literal["grammar", "kv_transfer"], *, at: int | None = None) -> None:
        """The request waits for its grammar to compile or for its KV to arrive, until `unblocked` or `admitted`."""
        self._report("blocked", {"request": request, "part": part}, at)

    def unblocked(self, request: Key, *, at: int | None = None) -> None:
        self._report("blocked", {"request": request}, at)

    def admitted(
        self,
        request: Key,
        prompt_tokens: int,
        *,
        cached_tokens: int | None = None,
        at: int | None = None,
        token_ids: Sequence[int] | None = None,
        cache_salt: object = None,
        block_size: int = 1,
        uncached_reason: UncachedReason | None = "evicted",
    ) -> None:
        """With `cached_tokens` and the prompt's `token_ids`, this also says whether it missed the prefix cache.

        Leave `token_ids` out if the request could not use the cache. Prompts are compared only if their `cache_salt`
        has the same `repr`, so put in it whatever else divides the cache, such as an adapter. `block_size` is the
        cache's, in tokens. `uncached_reason` is reported if an unchanged prefix was not cached; None reports nothing.
        """
        sender = self._sender
        if sender is None:
            return
        fields = {"request": request, "prompt_tokens": prompt_tokens, "cached_tokens": cached_tokens}
        if token_ids is None:
            self._report("admitted", fields, at)
            return
        if self._cache_misses is None:
            self._cache_misses = CacheMisses(sender)
        fields["at"] = monotonic_ns() if at is None else at
        self._cache_misses.report_admission(fields, token_ids, cache_salt, block_size, uncached_reason)

    def prefilled(self, request: Key, *, completely: bool = True) -> None:
        """The prefill is over, so later prompts are compared with this one, unless it was cut short.

        It is needed only if this reporter sees none of the request's decode steps, its tokens or its end.
        """
        if completely:
            self._prefilled((request,))
        elif self._cache_misses is not None:
            self._cache_misses.forget(request)

    def tokens(self, requests: Iterable[Key], *, at: int | None = None) -> None:
        """Reports delivered tokens. `requests` has a request's key once for each of its tokens."""
        if self._sender is None:
            return
        keys = as_keys(requests)
        if keys:
            self._prefilled(keys)
            self._report("tokens", {"requests": keys}, at, len(keys))

    def preempted(self, request: Key, *, at: int | None = None) -> None:
        self._report("preempted", {"request": request}, at)

    def ended(self, request: Key, outcome: Outcome = "stop", *, at: int | None = None) -> None:
        self.prefilled(request, completely=outcome in ("stop", "length"))
        self._report("ended", {"request": request, "outcome": outcome}, at)

    def _prefilled(self, requests: tuple[Key, ...]) -> None:
        if self._cache_misses is not None:
            self._cache_misses.prefilled(requests)

    def _poll(self) -> Fields | None:
        if self._cache_misses is not None:
            self._cache_misses.expire()
        return None

    def _report(self, kind: str, fields: Fields, at: int | None, values: int = 0) -> None:
        if self._sender is not None:
            fields["at"] = monotonic_ns() if at is None else at
            self._sender.put((kind, fields), values)


class Frontend(RequestReporter):
    """Reports requests from a process that runs no steps.

    If it is made or reports on a running asyncio loop, it also reports the times when that loop is blocked.
    """

    def __init__(self, *, engine: str | None = None, run: str | None = None, replica: int | None = None) -> None:
        super().__init__({"role": "frontend", "run": run, "replica": replica}, engine)
        # The watcher waits for a frontend's arrivals only once it knows that there is one.
        self.connect()
        if self._sender is not None:
            self._sender.monitor.watch_event_loop()

    def _report(self, kind: str, fields: Fields, at: int | None, values: int = 0) -> None:
        sender = self._sender
        if sender is None:
            return
        if kind == "arrived":
            sender.monitor.claim_thread()
        sender.monitor.watch_event_loop()
        super()._report(kind, fields, at, values)


def as_keys(requests: Iterable[Key]) -> tuple[Key, ...]:
    """A copy, since the caller's list may change before it is sent. A string is one key, not its letters."""
    return (requests,) if isinstance(requests, str) else tuple(requests)
