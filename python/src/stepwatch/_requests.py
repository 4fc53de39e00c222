"""Request events, reported by the loop or by a process that faces clients."""

from collections.abc import Iterable
from time import monotonic_ns
from typing import Literal

from ._reporter import Reporter
from ._wire import Fields

Outcome = Literal["stop", "length", "cancelled", "rejected", "invalid", "error"]
# The engine's own key for one sequence, unique among those that are open.
Key = str | int


class RequestReporter(Reporter):
    """Any thread may call these. Times are readings of `time.monotonic_ns()`, and `at` is now by default."""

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

    def admitted(
        self, request: Key, prompt_tokens: int, *, cached_tokens: int | None = None, at: int | None = None
    ) -> None:
        self._report(
            "admitted", {"request": request, "prompt_tokens": prompt_tokens, "cached_tokens": cached_tokens}, at
        )

    def tokens(self, requests: Iterable[Key], *, at: int | None = None) -> None:
        """Reports delivered tokens. `requests` has a request's key once for each of its tokens."""
        if self._sender is None:
            return
        keys = as_keys(requests)
        if keys:
            self._report("tokens", {"requests": keys}, at, len(keys))

    def preempted(self, request: Key, *, at: int | None = None) -> None:
        self._report("preempted", {"request": request}, at)

    def ended(self, request: Key, outcome: Outcome = "stop", *, at: int | None = None) -> None:
        self._report("ended", {"request": request, "outcome": outcome}, at)

    def _report(self, kind: str, fields: Fields, at: int | None, values: int = 0) -> None:
        if self._sender is not None:
            fields["at"] = monotonic_ns() if at is None else at
            self._sender.put((kind, fields), values)


class Frontend(RequestReporter):
    """Reports requests from a process that runs no steps."""

    def __init__(self, *, engine: str | None = None) -> None:
        super().__init__({"role": "frontend"}, engine)
        # The watcher waits for a frontend's arrivals only once it knows that there is one.
        self.connect()


def as_keys(requests: Iterable[Key]) -> tuple[Key, ...]:
    """A copy, since the caller's list may change before it is sent. A string is one key, not its letters."""
    return (requests,) if isinstance(requests, str) else tuple(requests)
