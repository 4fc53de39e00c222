"""Steps, admissions, preemptions and load, from vLLM's scheduler."""

import sys
from time import monotonic_ns
from typing import Any

from .._environment import variable, warn_once
from .._loop import Loop, Waiting
from .._plugin.steps import LoadReporter
from . import _batch
from ._admissions import AdmissionWatch
from ._engine import STEP_ATTRIBUTE, Instrument, identity, is_on_cpu, is_uniproc, reporting_ranks
from ._settings import settings
from ._uniproc import Launches, launches
from ._waits import GrammarWatch, TransferWatch


def install(workers_report: bool) -> None:
    def attach(_: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        config = scheduler.vllm_config
        if variable("VLLM_USE_RUST_FRONTEND") == "1":
            warn_once("requests are left out, since vLLM's Rust frontend runs no plugins")
        loop = Loop(
            reporting_ranks(config) if workers_report else 0,
            model=config.model_config.served_model_name,
            software="vllm",
            software_version=getattr(sys.modules["vllm"], "__version__", None),
            settings=Instrument("the settings").run(settings, config),
            **identity(config),
        )
        GrammarWatch(loop).attach(scheduler)
        TransferWatch(loop).attach(scheduler)
        # On a CPU a launch is the whole step, which is too long for the step before it to wait for its report.
        is_synchronous = is_uniproc(config) and is_on_cpu() and config.speculative_config is None
        overlaps = is_uniproc(config) and not is_synchronous
        SchedulerWatch(scheduler, loop, runs_model=is_synchronous, launches=launches if overlaps else None).attach()

    steps = Instrument("steps")
    steps.watch(steps.find("vllm.v1.core.sched.scheduler:Scheduler"), "__init__", after=attach)


class SchedulerWatch:
    """With `runs_model`, each step has been computed by the time that the next is scheduled.

    With `launches`, the scheduler's thread launches each step, and the device computes it meanwhile.
    """

    def __init__(
        self, scheduler: Any, loop: Loop, *, runs_model: bool = False, launches: Launches | None = None
    ) -> None:
        self._launches = launches
        self._scheduler = scheduler
        self._runs_model = runs_model
        self._loop = loop
        self._steps = Instrument("steps", on_failure=loop.abandon)
        self._requests_in_steps = Instrument("the requests in each step")
        self._reasons = Instrument("the reasons for queueing")
        self._admissions = Instrument("admissions")
        self._admission_watch = AdmissionWatch(scheduler, loop)
        self._speculation = Instrument("drafts")
        self._load = Instrument("the load")
        self._kv_usage = Instrument("the KV cache's usage")
        self._next_step = 0
        self._prep_began = 0
        self._busy = False
        self._out_of_blocks = False
        self._load_reporter = LoadReporter(loop)
        self._early_end: int | None = None
        self._drafts: list[tuple[str, int, int]] | None = None

    def attach(self) -> None:
        # Wrap the object and not the class, so that a subclass's overrides are timed whole.
        self._steps.watch(self._scheduler, "schedule", before=self._scheduling, after=self._scheduled)
        self._steps.watch(self._scheduler, "update_from_output", before=self._replied, after=self._applied)
        Instrument("a clean shutdown").watch(self._scheduler, "shutdown", after=self._shut_down)
        self._reasons.run(self._watch_allocations)
        self._loop.connect()
        self._load.run(self._report_load)

    def _watch_allocations(self) -> None:
        # From 0.36 the scheduler notes this itself, which spares a hook for each row.
        if not hasattr(self._scheduler, "prefill_kv_stopped"):
            self._reasons.watch(self._scheduler.kv_cache_manager, "allocate_slots", after=self._allocated)

    def _allocated(self, blocks: Any, *_: Any, **__: Any) -> None:
        self._out_of_blocks |= blocks is None

    def _scheduling(self, *_: Any, **__: Any) -> None:
        # vLLM takes a step's tokens only after it has run the next one, whose time that is.
        if self._runs_model:
            self._loop.end()
        self._prep_began = monotonic_ns()
        self._out_of_blocks = False
        # After idling, the loop must know that it has requests, or a hang in scheduling them would not be overdue.
        if not self._busy:
            self._load.run(self._report_load)

    def _scheduled(self, output: Any, *_: Any, **__: Any) -> None:
        # Most steps only decode. The code here is cold in each, so every call that is skipped saves microseconds.
        if output.scheduled_new_reqs:
            self._admissions.run(self._admission_watch.scheduled, output, self._prep_began)
            self._load.run(self._report_load)
        tokens = output.total_num_scheduled_tokens
        if not tokens:
            self._busy = False
            return
        step = self._next_step
        self._next_step += 1
        setattr(output, STEP_ATTRIBUTE, step)
        rows = len(output.num_scheduled_tokens)
        draft_tokens = _batch.count_draft_tokens(output) if output.scheduled_spec_decode_tokens else 0
        shape = self._requests_in_steps.run(_batch.shape, output, draft_tokens)
        shape = shape or {"kind": "decode" if tokens - draft_tokens == rows else "mixed"}
        self._loop.begin(
            step,
            rows=rows,
            tokens=tokens,
            draft_tokens=draft_tokens or None,
            waiting=self._reasons.run(self._why_others_wait, output, shape["kind"]),
            at=self._prep_began,
            busy=self._busy,
            **shape,
        )
        self._loop.dispatched()

    def _replied(self, scheduler_output: Any, model_runner_output: Any, *_: Any, **__: Any) -> None:
        step = getattr(scheduler_output, STEP_ATTRIBUTE, None)
        if step is not None:
            self._loop.replied(step)
            if self._launches is not None:
                self._early_end = self._launches.early_end(step, self._loop.running_since())
            if scheduler_output.scheduled_spec_decode_tokens:
                self._drafts = self._speculation.run(
                    _batch.verified_drafts, scheduler_output, model_runner_output, self._scheduler.requests
                )
        # Preemptions are reported here and not at scheduling, when the previous step's token is still on its way and
        # would seem to end the preemption.
        for key in scheduler_output.preempted_req_ids or ():
            self._loop.preempted(key)

    def _applied(self, _result: Any, scheduler_output: Any, *_: Any, **__: Any) -> None:
        step = getattr(scheduler_output, STEP_ATTRIBUTE, None)
        if step is not None:
            self._loop.end(step, drafts=self._drafts, at=self._early_end)
            self._drafts = None
        self._admissions.run(self._admission_watch.applied)
        self._busy = bool(self._load.run(self._report_load)) and step is not None

    def _shut_down(self, *_: Any, **__: Any) -> None:
        self._loop.close()

    def _why_others_wait(self, output: Any, kind: str) -> Waiting:
        scheduler = self._scheduler
        running, waiting = scheduler.get_request_counts()
        if waiting and getattr(scheduler, "prefill_kv_stopped", self._out_of_blocks):
            return "queued_memory"
        if running >= scheduler.max_num_active_reqs:
            return "queued_batch"
        # With none waiting, the reason is for those that arrive during the step.
        if not waiting or output.total_num_scheduled_tokens >= scheduler.max_num_scheduled_tokens:
            return "queued" if kind == "decode" else "queued_prompts"
        return "queued"

    def _report_load(self) -> bool:
        """Says whether any request is left."""
        running, waiting = self._scheduler.get_request_counts()
        if self._load_reporter.is_due(self._next_step, running, waiting):
            kv_usage = self._kv_usage.run(lambda: self._scheduler.kv_cache_manager.usage)
            self._load_reporter.report(self._next_step, running, waiting, kv_usage)
        return bool(running or waiting)
