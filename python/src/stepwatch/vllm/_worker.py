"""A rank's steps, from vLLM's worker."""

from typing import Any

from .._plugin.marks import RankMarks, make_marks, profiles
from . import _model
from ._engine import STEP_ATTRIBUTE, Instrument, identity, is_uniproc, reporting_ranks
from ._uniproc import Launches, launches

GPU_RUNNER = "vllm.v1.worker.gpu.model_runner"
GRAPHS = {"FULL": "full", "PIECEWISE": "piecewise", "NONE": "eager"}


def install() -> bool:
    """Says whether ranks can report, so that the loop does not wait for those that cannot."""
    ranks = Instrument("ranks")
    base = ranks.find("vllm.v1.worker.worker_base:WorkerBase")
    for method in ("load_model", "execute_model", "sample_tokens"):
        ranks.run(getattr, base, method)
    ranks.watch(ranks.find("vllm.v1.worker.worker_base:WorkerWrapperBase"), "init_device", after=_initialised)
    return ranks.works


def _initialised(_result: None, wrapper: Any, *_: Any, **__: Any) -> None:
    worker = wrapper.worker
    Instrument("ranks").watch(worker, "load_model", after=lambda *_, **__: _attach(worker))


def _attach(worker: Any) -> None:
    config = worker.vllm_config
    ranks = reporting_ranks(config)
    if not ranks:
        return
    marks = make_marks(worker.rank % ranks, ranks, worker.device, identity(config))
    WorkerWatch(worker, marks, launches if is_uniproc(config) else None).attach()
    if profiles():
        _model.attach(worker, marks)
    marks.rank.connect()


class WorkerWatch:
    def __init__(self, worker: Any, marks: RankMarks, launches: Launches | None) -> None:
        self._worker = worker
        self._marks = marks
        self._launches = launches
        self._step: int | None = None
        self._tokens = 0
        self._graph: str | None = None
        self._rounds = 0
        self._lockstep: tuple[int, int] | None = None

    def attach(self) -> None:
        steps = Instrument("this rank's steps", on_failure=self._marks.end)
        steps.watch(self._worker, "execute_model", before=self._executing, after=self._executed)
        steps.watch(self._worker, "sample_tokens", before=self._sampling, after=self._end)
        optional = {
            "the applying of masks": self._watch_masks,
            "the drafter's time": self._watch_drafter,
            "the steps' graphs": self._watch_graphs,
            "waits for other replicas": self._watch_lockstep,
        }
        for name, watch in optional.items():
            instrument = Instrument(name)
            instrument.run(watch, instrument)

    def _watch_masks(self, instrument: Instrument) -> None:
        applier = self._worker.model_runner.structured_outputs_worker
        # A model that samples no tokens has none.
        if applier is not None:
            instrument.time(applier, "apply_grammar_bitmask", "grammar")

    def _watch_drafter(self, instrument: Instrument) -> None:
        if self._worker.vllm_config.speculative_config is not None:
            for method in ("propose", "capture"):
                self._marks.watch_drafter(instrument, self._worker.model_runner.speculator, method)

    def _watch_graphs(self, instrument: Instrument) -> None:
        # Drafters import this function into modules of their own, so only the target's calls come here.
        if self._has_graphs():
            instrument.watch(instrument.find(GPU_RUNNER), "dispatch_cg_and_sync_dp", after=self._dispatched)

    def _has_graphs(self) -> bool:
        mode = self._worker.vllm_config.compilation_config.cudagraph_mode
        return mode is not None and mode.name != "NONE"

    def _watch_lockstep(self, instrument: Instrument) -> None:
        # Only a mixture's replicas keep this size.
        if self._worker.vllm_config.parallel_config.data_parallel_size == 1:
            return
        from vllm.distributed.parallel_state import get_dp_group

        # The first is how the runner for GPUs agrees on the batch's size, and the second how the one for CPUs does.
        self._marks.watch_replica_sync(instrument, get_dp_group(), "cpu_all_reduce_", self._synced)
        self._marks.watch_replica_sync(instrument, instrument.find("vllm.v1.worker.dp_utils"), "_run_ar", self._synced)
        instrument.watch(self._worker, "execute_dummy_batch", before=self._idling, after=self._idled)

    def _begin(self, step: int | None, tokens: int) -> None:
        self._step = step
        self._tokens = tokens
        self._graph = None
        self._lockstep = None
        self._marks.begin(step)

    def _executing(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        self._step = getattr(scheduler_output, STEP_ATTRIBUTE, None)
        if self._step is not None:
            self._begin(self._step, scheduler_output.total_num_scheduled_tokens)

    def _dispatched(self, dispatch: Any, *_: Any, **__: Any) -> None:
        # vLLM turns graphs off after loading the model, if its attention backend cannot be captured.
        if self._has_graphs():
            self._graph = GRAPHS[dispatch[0].cg_mode.name]

    def _synced(self) -> None:
        # Every replica takes part in each of these collectives, from its warm-up on, so their counts agree.
        self._rounds += 1
        self._lockstep = self._lockstep or (self._rounds, self._tokens)

    def _executed(self, output: Any, *_: Any, **__: Any) -> None:
        # Without an output, the loop goes on to ask for the tokens.
        if output is not None:
            self._end()
        elif self._step is not None:
            self._marks.pause()
            if self._launches is not None:
                self._launches.returned(self._step)

    def _sampling(self, *_: Any, **__: Any) -> None:
        if self._step is not None:
            self._marks.stage("sample")

    def _end(self, *_: Any, **__: Any) -> None:
        if self._step is None:
            return
        self._marks.end(self._graph, self._lockstep)
        if self._launches is not None:
            self._launches.returned(self._step, self._marks.rank.last_duration())
        self._step = None

    def _idling(self, *_: Any, **__: Any) -> None:
        self._begin(None, 0)

    def _idled(self, *_: Any, **__: Any) -> None:
        self._marks.end(self._graph, self._lockstep)
