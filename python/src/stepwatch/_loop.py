"""The step loop's times."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic_ns
from typing import Literal

from ._requests import Key, RequestReporter, as_keys
from ._wire import Fields

Kind = Literal["decode", "prefill", "mixed"]
Waiting = Literal["queued_batch", "queued_memory", "queued_prompts", "queued"]

MAX_IN_FLIGHT = 64
# A shorter gap between two steps counts as the loop's overhead, and not as idle time.
MIN_IDLE_NS = 1_000_000


@dataclass(slots=True)
class _Step:
    number: int
    shape: Fields
    values: int
    began: int
    busy: bool
    dispatched: int | None = None
    replied: int | None = None


class Loop(RequestReporter):
    """An engine's step loop. `ranks` is how many `Rank`s report its steps, and may be 0.

    One thread marks the steps. Several may be in flight, and they end in the order in which they began.

    `software` and `software_version` say what the engine is. `settings` has up to 32 of its flags, without their
    leading dashes, and their values. The watcher shows them, so leave out secrets and paths.
    """

    def __init__(
        self,
        ranks: int = 1,
        *,
        engine: str | None = None,
        model: str | None = None,
        software: str | None = None,
        software_version: str | None = None,
        settings: Mapping[str, object] | None = None,
        run: str | None = None,
        replica: int | None = None,
    ) -> None:
        hello = {
            "role": "loop",
            "ranks": ranks,
            "model": model,
            "software": software,
            "software_version": software_version,
            "settings": dict(settings) if settings else None,
            "run": run,
            "replica": replica,
        }
        super().__init__(hello, engine)
        self._in_flight: list[_Step] = []
        self._last_number: int | None = None
        self._last_end = 0
        self._has_requests_since: int | None = None

    def begin(
        self,
        step: int,
        kind: Kind = "decode",
        rows: int = 1,
        tokens: int = 1,
        *,
        prefill: Iterable[Key] = (),
        decode: Iterable[Key] = (),
        waiting: Waiting | None = None,
        decode_rows: int | None = None,
        decode_context: int | None = None,
        prompt_context: int | None = None,
        draft_tokens: int | None = None,
        at: int | None = None,
        busy: bool = False,
    ) -> None:
        """Starts a step's prep: now, or `at` an earlier reading of `time.monotonic_ns()`.

        `prefill` and `decode` are the requests in it, and `waiting` is why the others are not. `busy` says that the
        engine has had work ever since the previous step, so that the gap counts towards this one, however long.
        `draft_tokens` is how many of `tokens` are drafts to verify.
        """
        if self._sender is None:
            return
        began = monotonic_ns() if at is None else at
        self._sender.monitor.claim_thread()
        self._sender.start()
        prefill = as_keys(prefill)
        decode = as_keys(decode)
        self._prefilled(decode)
        shape = {
            "kind": kind,
            "rows": rows,
            "tokens": tokens,
            "prefill": prefill or None,
            "decode": decode or None,
            "waiting": waiting,
            "decode_rows": decode_rows,
            "decode_context": decode_context,
            "prompt_context": prompt_context,
            "draft_tokens": draft_tokens,
        }
        # A step that was begun and never dispatched is discarded.
        if self._in_flight and self._in_flight[-1].dispatched is None:
            self._in_flight.pop()
        if len(self._in_flight) >= MAX_IN_FLIGHT:
            self._drop(1)
        self._in_flight.append(_Step(step, shape, len(prefill) + len(decode), began, busy))

    def dispatched(self) -> None:
        """The newest step has gone to the ranks."""
        if self._in_flight:
            self._in_flight[-1].dispatched = monotonic_ns()

    def replied(self, step: int | None = None) -> None:
        """The last rank has answered: for this step, or the oldest that has had no answer."""
        for candidate in self._in_flight:
            if candidate.replied is None and step in (None, candidate.number):
                candidate.replied = monotonic_ns()
                return

    def running_since(self) -> int | None:
        """When the ranks could start on the oldest step: at its dispatch, or at the previous step's end if later."""
        for oldest in self._in_flight[:1]:
            return max(oldest.dispatched or oldest.began, self._last_end)
        return None

    def end(
        self,
        step: int | None = None,
        *,
        sample_ns: int | None = None,
        drafts: Sequence[tuple[Key, int, int]] | None = None,
        at: int | None = None,
    ) -> None:
        """The tokens of this step, or of the oldest, are applied. Steps before it that have not ended are dropped.

        `sample_ns` is any sampling that the loop did itself, after the reply. `drafts` has each request whose drafts
        were verified, how many it had and how many were accepted. `at` ends the step at an earlier time than now.
        """
        if self._sender is None:
            return
        now = monotonic_ns() if at is None else at
        for index, candidate in enumerate(self._in_flight):
            if step is None or step == candidate.number:
                if index:
                    self._drop(index)
                fields = candidate.shape
                fields.update(
                    self._times(candidate, now), sample_ns=sample_ns, drafts=tuple(drafts) if drafts else None
                )
                self._sender.put(("step", fields), candidate.values + len(drafts or ()))
                self._sender.monitor.stacks.recent_steps_ns.append(fields["wall_ns"])
                self._last_number = candidate.number
                self._last_end = now
                del self._in_flight[0]
                return

    def abandon(self) -> None:
        """Drops the steps in flight, after a failure. Otherwise the watcher would take them for a hang."""
        self._drop(len(self._in_flight))

    def load(self, running: int, waiting: int, kv_usage: float | None = None) -> None:
        """How many requests are in the batch and in the queue, and the share of the KV cache in use."""
        if self._sender is None:
            return
        if not running and not waiting:
            self._has_requests_since = None
        elif self._has_requests_since is None:
            self._has_requests_since = monotonic_ns()
        self._sender.put(("load", {"running": running, "waiting": waiting, "kv_usage": kv_usage}))

    def _drop(self, oldest: int) -> None:
        del self._in_flight[:oldest]
        if self._sender is not None:
            self._sender.count_dropped(oldest)

    def _started(self, step: _Step) -> int:
        idled = not step.busy and step.began - self._last_end >= MIN_IDLE_NS
        return step.began if idled or self._last_number is None else self._last_end

    def _times(self, step: _Step, end: int) -> Fields:
        started = self._started(step)
        dispatched = step.dispatched or step.began
        replied = min(step.replied or end, end)
        return {
            "step": step.number,
            "started": started,
            "wall_ns": end - started,
            "prep_ns": dispatched - step.began,
            "prep_hidden": dispatched <= self._last_end or None,
            "round_trip_ns": max(replied - max(dispatched, self._last_end), 0),
        }

    def _poll(self) -> Fields | None:
        super()._poll()
        # A slice, since the loop's thread may empty the list meanwhile.
        for oldest in self._in_flight[:1]:
            return {"step": oldest.number, "started": self._started(oldest)}
        return None if self._last_number is None else {"step": self._last_number, "done": True}

    def _working_since(self) -> int | None:
        for oldest in self._in_flight[:1]:
            return self._started(oldest)
        since = self._has_requests_since
        return None if since is None else max(since, self._last_end)
