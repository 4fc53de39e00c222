"""Steps, admissions, preemptions and load, from vLLM's scheduler."""

import sys
from time import monotonic_ns
from typing import Any

from .._environment import variable, warn_once
from .._loop import Loop, Waiting
from ._admissions import AdmissionWatch
from ._engine import STEP_ATTRIBUTE, engine_id, is_first_replica, reporting_ranks, runs_model_on_this_thread
from ._hooks import Instrument
from ._settings import settings
from ._waits import GrammarWatch, TransferWatch

LOAD_STEPS = 16


def install(workers_report: bool) -> None:
    def attach(_: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        config = scheduler.vllm_config
        if variable("VLLM_USE_RUST_FRONTEND") == "1":
            warn_once("requests are left out, since vLLM's Rust frontend runs no plugins")
        if is_first_replica(config):
            ranks = reporting_ranks(config) if workers_report else 0
            loop = Loop(
                ranks,
                engine=engine_id(config),
                model=config.model_config.served_model_name,
                software="vllm",
                software_version=getattr(sys.modules["vllm"], "__version__", None),
                settings=Instrument("the settings").run(settings, config),
            )
            GrammarWatch(loop).attach(scheduler)
            TransferWatch(loop).attach(scheduler)
            SchedulerWatch(scheduler, loop, runs_model=runs_model_on_this_thread(config)).attach()

    steps = Instrument("steps")
    steps.watch(steps.find("vllm.v1.core.sched.scheduler:Scheduler"), "__init__", after=attach)


class SchedulerWatch:
    """With `runs_model`, each step has been computed by the time that the next is scheduled."""

    def __init__(self, scheduler: Any, loop: Loop, *, runs_model: bool = False) -> None:
        self._scheduler = scheduler
        self._runs_model = runs_model
        self._loop = loop
        self._steps = Instrument("steps", on_failure=loop.abandon)
        self._requests_in_steps = Instrument("the requests in each step")
        self._reasons = Instrument("the reasons for queueing")
        self._admissions = Instrument("admissions")
        self._admission_watch = AdmissionWatch(scheduler, loop)
        self._preemptions = Instrument("preemptions")
        self._load = Instrument("the load")
        self._kv_usage = Instrument("the KV cache's usage")
        self._next_step = 0
        self._prep_began = 0
        self._busy = False
        self._out_of_blocks = False
        self._last_load: tuple[int, int, float | None] | None = None
        self._last_load_step = 0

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
        self._admissions.run(self._admission_watch.scheduled, output, self._prep_began)
        self._load.run(self._report_load)
        if not output.total_num_scheduled_tokens:
            self._busy = False
            return
        step = self._next_step
        self._next_step += 1
        setattr(output, STEP_ATTRIBUTE, step)
        rows = len(output.num_scheduled_tokens)
        tokens = output.total_num_scheduled_tokens
        shape = self._requests_in_steps.run(self._shape, output) or {"kind": "decode" if tokens == rows else "mixed"}
        waiting = self._reasons.run(self._why_others_wait, output, shape["kind"])
        self._loop.begin(step, rows=rows, tokens=tokens, waiting=waiting, at=self._prep_began, busy=self._busy, **shape)
        self._loop.dispatched()

    def _replied(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        step = getattr(scheduler_output, STEP_ATTRIBUTE, None)
        if step is not None:
            self._loop.replied(step)
        # Preemptions are reported here and not at scheduling, when the previous step's token is still on its way and
        # would seem to end the preemption.
        self._preemptions.run(self._report_preemptions, scheduler_output)

    def _applied(self, _result: Any, scheduler_output: Any, *_: Any, **__: Any) -> None:
        step = getattr(scheduler_output, STEP_ATTRIBUTE, None)
        if step is not None:
            self._loop.end(step)
        self._admissions.run(self._admission_watch.applied)
        self._busy = bool(self._load.run(self._report_load)) and step is not None

    def _shut_down(self, *_: Any, **__: Any) -> None:
        self._loop.close()

    def _shape(self, output: Any) -> dict[str, Any]:
        prefill = []
        decode = []
        prompt_context = 0
        decode_context = 0
        requests = self._scheduler.requests
        for key, tokens in output.num_scheduled_tokens.items():
            request = requests[key]
            # The count already includes this step.
            context = request.num_computed_tokens - tokens
            # After a preemption, generated tokens are recomputed as prefill.
            if context < request.num_prompt_tokens or context < request.num_tokens - 1:
                prefill.append(key)
                prompt_context += tokens * context + tokens * (tokens - 1) // 2
            else:
                decode.append(key)
                decode_context += context
        return {
            "kind": "mixed" if prefill and decode else "prefill" if prefill else "decode",
            "prefill": prefill,
            "decode": decode,
            "decode_rows": len(decode),
            "prompt_context": prompt_context,
            "decode_context": decode_context,
        }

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

    def _report_preemptions(self, output: Any) -> None:
        for key in output.preempted_req_ids or ():
            self._loop.preempted(key)

    def _report_load(self) -> bool:
        """Says whether any request is left."""
        running, waiting = self._scheduler.get_request_counts()
        kv_usage = self._kv_usage.run(lambda: self._scheduler.kv_cache_manager.usage)
        load = (running, waiting, kv_usage)
        # Most steps change nothing, but a watcher that has restarted needs to hear it again.
        if load != self._last_load or self._next_step >= self._last_load_step + LOAD_STEPS:
            self._loop.load(*load)
            self._last_load = load
            self._last_load_step = self._next_step
        return bool(running or waiting)
