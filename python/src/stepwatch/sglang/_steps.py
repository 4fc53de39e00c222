"""Steps and load, from the scheduler of a replica's first rank."""

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from .._loop import Loop, Waiting
from .._plugin.steps import LoadReporter, decode_shape, step_shape
from .._rank import Rank
from . import _metadata
from ._engine import Instrument
from ._requests import RequestWatch


def tokens_in(batch: Any, context: Any) -> tuple[int, int]:
    """How many tokens the model is given, and how many of those are drafts."""
    if batch.forward_mode.is_extend():
        return batch.extend_num_tokens, 0
    rows = len(batch.reqs)
    # The number that SGLang calls its draft tokens includes the last token that was sampled.
    width = 1 if batch.spec_algorithm.is_none() else context.get_spec().speculative_num_draft_tokens
    return rows * width, rows * (width - 1)


class StepWatch:
    """In the overlap loop, SGLang launches each step before it takes the result of the one before.

    The launch is the later step's time, so the earlier step ends where it had been computed.
    """

    def __init__(self, scheduler: Any, loop: Loop, requests: RequestWatch, rank: Rank | None, context: Any) -> None:
        self._scheduler = scheduler
        self._loop = loop
        self._requests = requests
        self._rank = rank
        self._context = context
        self._steps = Instrument("steps", on_failure=loop.abandon)
        self._requests_in_steps = Instrument("the requests in each step")
        self._reasons = Instrument("the reasons for queueing")
        self._drafts = Instrument("accepted drafts")
        self._load = Instrument("the load")
        self._kv_usage = Instrument("the KV cache's usage")
        self._load_reporter = LoadReporter(loop)
        self._launch_computes = scheduler.device == "cpu" and context.get_parallel().pp_size == 1
        self._prep_began: int | None = None
        self._busy = False
        # The newest step's number, and when its prep began and its launch returned.
        self._newest_step = 0
        self._newest_began = 0
        self._newest_launched = 0
        # For each step in flight, what gives its time on this rank's device.
        self._durations: dict[int, Callable[[], int | None]] = {}

    def attach(self) -> None:
        # Wrap the object and not the class, so that a subclass's overrides are timed whole.
        scheduler = self._scheduler
        self._steps.watch(scheduler, "get_next_batch_to_run", before=self._scheduling, after=self._scheduled)
        self._steps.watch(scheduler, "run_batch", before=self._launching, after=self._launched)
        self._steps.watch(scheduler, "process_batch_result", after=self._processed)
        pauses = Instrument("the pauses of generation")
        pauses.watch(pauses.run(lambda: type(scheduler.pause_state)), "start_window", after=self._paused)
        replies = Instrument("the time of the ranks' reply")
        # The object is frozen. This method returns as soon as a decode step's tokens are on the host.
        processor = replies.run(lambda: type(scheduler.batch_result_processor))
        replies.watch(processor, "resolve_output_ids", after=self._resolved)
        self._loop.connect()
        self._load.run(self._report_load)

    def _scheduling(self, *_: Any, **__: Any) -> None:
        if self._launch_computes:
            self._loop.end()
        self._prep_began = monotonic_ns()
        # After idling, the loop must know that it has requests, or a hang in scheduling them would not be overdue.
        if not self._busy:
            self._load.run(self._report_load)

    def _scheduled(self, plan: Any, *_: Any, **__: Any) -> None:
        if plan.batch_to_run is None:
            self._busy = False

    def _launching(self, batch: Any, *_: Any, **__: Any) -> None:
        # The loops for prefill and decode on separate servers choose their batches in other methods.
        began = self._prep_began or monotonic_ns()
        self._prep_began = None
        if not _computes(batch):
            self._busy = False
            return
        self._requests.admit(batch, began)
        self._load.run(self._report_load)
        self._newest_step = self._scheduler.forward_ct + 1
        self._newest_began = began
        tokens, draft_tokens = tokens_in(batch, self._context)
        kind = "decode" if batch.forward_mode.is_decode() else "mixed"
        shape = self._requests_in_steps.run(self._shape, batch) or {"kind": kind}
        self._loop.begin(
            self._newest_step,
            rows=len(batch.reqs),
            tokens=tokens,
            draft_tokens=draft_tokens or None,
            waiting=self._reasons.run(self._why_others_wait, shape["kind"]),
            at=began,
            busy=self._busy,
            **shape,
        )
        self._loop.dispatched()
        self._busy = True

    def _launched(self, _result: Any, batch: Any, *_: Any, **__: Any) -> None:
        if not _computes(batch):
            return
        self._newest_launched = monotonic_ns()
        if self._launch_computes:
            self._loop.replied(self._newest_step)
        elif self._rank is not None:
            self._durations[self._newest_step] = self._rank.last_duration()

    def _resolved(self, _output_ids: Any, _processor: Any, _result: Any, batch: Any) -> None:
        self._loop.replied(batch.forward_iter)

    def _processed(self, _returned: Any, batch: Any, result: Any, *_: Any, **__: Any) -> None:
        if _computes(batch):
            step = batch.forward_iter
            drafts = self._drafts.run(self._verified_drafts, batch, result)
            self._loop.end(step, drafts=drafts, at=self._end_before_launch(step))
            self._requests.processed(batch)
        has_requests = bool(self._load.run(self._report_load))
        self._busy = self._busy and has_requests

    def _paused(self, *_: Any, **__: Any) -> None:
        """A step's result is not taken during a pause, which is no hang and no part of any step."""
        self._loop.abandon()
        self._busy = False

    def _end_before_launch(self, step: int) -> int | None:
        """When the step ended, if the device had finished it while this thread was still launching the next."""
        duration = self._durations.pop(step, None)
        if duration is None or step == self._newest_step:
            return None
        ns = duration()
        started = self._loop.running_since()
        if ns is None or started is None or started + ns >= self._newest_launched:
            return None
        return max(started + ns, self._newest_began)

    def _shape(self, batch: Any) -> dict[str, Any]:
        prefill_rows = batch.num_prefill_rows()
        if not prefill_rows:
            keys = [_metadata.keys(request)[0] for request in batch.reqs]
            # A request's length does not yet count the token of a step that is in flight.
            return decode_shape(keys, sum(request.seqlen + request.inflight_steps - 1 for request in batch.reqs))
        rows = zip(batch.reqs, batch.extend_lens, batch.prefix_lens)
        shape = step_shape(
            (request.rid, row < prefill_rows, tokens, context) for row, (request, tokens, context) in enumerate(rows)
        )
        shape["prefill"] = [key for request in batch.reqs[:prefill_rows] for key in _metadata.keys(request)]
        # By default, the running requests sit a prefill out. They wait for it just as they would in a mixed step.
        shape["decode"] = [_metadata.keys(request)[0] for request in self._scheduler.running_reqs]
        return shape

    def _why_others_wait(self, kind: str) -> Waiting:
        scheduler = self._scheduler
        running, waiting = self._request_counts()
        if waiting and scheduler.prefill_admission_no_token:
            return "queued_memory"
        if running >= scheduler.get_admission_cap():
            return "queued_batch"
        # SGLang also sets this flag when memory has run out, and admits nothing until a request leaves.
        if waiting and scheduler.running_batch.batch_is_full:
            return "queued_memory"
        return "queued" if kind == "decode" else "queued_prompts"

    def _verified_drafts(self, batch: Any, result: Any) -> list[tuple[str, int, int]] | None:
        accepted = getattr(result, "num_correct_drafts_per_req_cpu", None)
        if not accepted:
            return None
        width = result.speculative_num_draft_tokens or self._context.get_spec().speculative_num_draft_tokens
        return [(_metadata.keys(request)[0], width - 1, count) for request, count in zip(batch.reqs, accepted)]

    def _request_counts(self) -> tuple[int, int]:
        scheduler = self._scheduler
        running = len(scheduler.running_reqs) + len(scheduler.prefill_launched_reqs) + len(scheduler.chunked_reqs)
        return running, len(scheduler.waiting_queue) + len(scheduler.grammar_manager.grammar_queue)

    def _report_load(self) -> bool:
        """Says whether any request is left."""
        running, waiting = self._request_counts()
        if self._load_reporter.is_due(self._newest_step, running, waiting):
            observer = self._scheduler.pool_stats_observer
            kv_usage = self._kv_usage.run(lambda: observer.get_pool_stats().get_kv_token_stats()[1])
            self._load_reporter.report(self._newest_step, running, waiting, kv_usage)
        return bool(running or waiting)


def _computes(batch: Any) -> bool:
    """An idle replica runs an empty batch, and a decode server a prebuilt one for the requests that it was handed."""
    return not batch.forward_mode.is_idle() and not batch.forward_mode.is_prebuilt()
