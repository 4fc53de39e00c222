"""Starts the reporters in each of SGLang's schedulers. Every rank is a scheduler, and a replica's first is its loop."""

import sys
from typing import Any

from .._environment import warn_once
from .._loop import Loop
from .._plugin.marks import RankMarks, make_marks
from .._reporter import Reporter
from ._engine import Instrument, context, identity, ranks_in_replica, reporting_ranks
from ._ranks import RankWatch
from ._requests import RequestWatch
from ._settings import settings
from ._steps import StepWatch


def install() -> None:
    process = SchedulerProcess()
    ranks = Instrument("ranks")
    steps = Instrument("steps")
    scheduler = steps.find("sglang.srt.managers.scheduler:Scheduler")
    ranks.watch(scheduler, "init_all_cuda_graphs", before=process.start_rank)
    steps.watch(scheduler, "run_event_loop", before=process.start_serving, failed=process.crash)


class SchedulerProcess:
    def __init__(self) -> None:
        self._marks: RankMarks | None = None
        self._rank_watch: RankWatch | None = None
        self._reporters: list[Reporter] = []

    def start_rank(self, scheduler: Any) -> None:
        """The model is loaded, and no graph is captured yet."""
        parallel = context().get_parallel()
        device = scheduler.tp_worker.model_runner.device
        ranks = reporting_ranks(parallel, device)
        if not ranks:
            return
        if device == "cuda":
            device = f"cuda:{context().get_device().gpu_id}"
        marks = make_marks(parallel.tp_rank % ranks, ranks, device, identity(parallel, parallel.dp_rank))
        watch = RankWatch(scheduler, marks, context())
        watch.attach_model()
        self._marks = marks
        self._rank_watch = watch

    def start_serving(self, scheduler: Any) -> None:
        rank = None
        if self._marks is not None and self._rank_watch is not None and self._rank_watch.attach_steps():
            rank = self._marks.rank
            rank.connect()
            self._reporters.append(rank)
        masks = Instrument("the making of masks")
        masks.time(masks.find("sglang.srt.sampling.sampling_pipeline"), "apply_grammar_mask", "grammar")
        if not context().is_scheduler_io_rank():
            return

        parallel = context().get_parallel()
        if getattr(scheduler, "rust_server", None) is not None:
            warn_once("requests are left out, since SGLang's Rust server runs no plugins")
        loop = Loop(
            0 if rank is None else ranks_in_replica(parallel),
            model=context().get_serving().served_model_name,
            software="sglang",
            software_version=getattr(sys.modules["sglang"], "__version__", None),
            settings=Instrument("the settings").run(settings, scheduler, context()),
            **identity(parallel, parallel.dp_rank),
        )
        self._reporters.append(loop)
        requests = RequestWatch(scheduler, loop)
        requests.attach(reports_arrivals=parallel.num_dp_ranks > 1)
        StepWatch(scheduler, loop, requests, rank, context()).attach()

    def crash(self, error: Exception, *_: Any, **__: Any) -> None:
        """SGLang handles the error and exits later, which would look like a clean exit."""
        for reporter in self._reporters:
            reporter.__exit__(type(error), error, None)
