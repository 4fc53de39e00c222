"""A rank's steps and collectives, from vLLM's worker."""

from typing import Any

from .._environment import variable
from .._rank import Rank
from ..cuda import CudaRank
from . import _phases
from ._engine import STEP_ATTRIBUTE, engine_id, is_first_replica, reporting_ranks
from ._hooks import Instrument

COLLECTIVES = ("all_reduce", "all_gather", "all_gatherv", "gather", "reduce_scatter", "reduce_scatterv")


def install() -> bool:
    """Says whether ranks can report, so that the loop does not wait for those that cannot."""
    ranks = Instrument("ranks")

    def initialised(_: None, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        worker = wrapper.worker
        ranks.watch(worker, "load_model", after=lambda *_, **__: _attach(worker))

    base = ranks.find("vllm.v1.worker.worker_base:WorkerBase")
    for method in ("load_model", "execute_model", "sample_tokens"):
        ranks.run(getattr, base, method)
    ranks.watch(ranks.find("vllm.v1.worker.worker_base:WorkerWrapperBase"), "init_device", after=initialised)
    return ranks.works


def _attach(worker: Any) -> None:
    config = worker.vllm_config
    ranks = reporting_ranks(config)
    if not ranks or not is_first_replica(config):
        return
    profile = variable("SMILE_DECODE_PROFILE") != "0"
    on_cpu = worker.device.type == "cpu"
    number = worker.rank % ranks
    if on_cpu:
        rank = Rank(number, ranks, engine=engine_id(config), device="cpu")
    else:
        rank = CudaRank(number, ranks, engine=engine_id(config), device=str(worker.device), stamps=profile)
    watch = WorkerWatch(worker, rank)
    watch.attach_steps()
    watch.attach_masks()
    if profile:
        watch.attach_profile(on_cpu)
    rank.connect()


class WorkerWatch:
    def __init__(self, worker: Any, rank: Rank) -> None:
        self._worker = worker
        self._rank = rank
        self._in_step = False
        self._in_logits = False
        self._collective_depth = 0

    def attach_steps(self) -> None:
        steps = Instrument("this rank's steps", on_failure=self._rank.end)
        steps.watch(self._worker, "execute_model", before=self._executing, after=self._executed)
        steps.watch(self._worker, "sample_tokens", before=self._sampling, after=self._end)

    def attach_masks(self) -> None:
        masks = Instrument("the applying of masks")
        applier = masks.run(lambda: self._worker.model_runner.structured_outputs_worker)
        # A model that samples no tokens has none.
        if applier is not None:
            masks.time(applier, "apply_grammar_bitmask", "grammar")

    def attach_profile(self, on_cpu: bool) -> None:
        collectives = Instrument("collectives")
        collectives.run(self._watch_collectives, collectives)
        logits = Instrument("the logits' time")
        logits.run(self._watch_logits, logits)
        # Without marks for the collectives, the time spent waiting in them would count towards a phase.
        if collectives.works:
            phases = Instrument("the layers' phases")
            phases.run(_phases.attach, self._worker, self._rank, on_cpu, phases)

    def _watch_logits(self, instrument: Instrument) -> None:
        from torch.compiler import is_compiling

        model = self._worker.get_model()
        # A pooling model has no logits.
        if self._worker.vllm_config.model_config.runner_type != "pooling":
            hooks = {"before": self._computing_logits, "after": self._computed_logits}
            instrument.watch(model, "compute_logits", unless=is_compiling, **hooks)

    def _watch_collectives(self, instrument: Instrument) -> None:
        from torch.compiler import is_compiling
        from vllm.distributed.parallel_state import get_tp_group

        group = get_tp_group()
        if group.world_size == 1:
            return
        if self._worker.vllm_config.compilation_config.mode and not group.use_custom_op_call:
            raise RuntimeError("torch.compile would trace into the collectives")

        def entering(*_: Any, **__: Any) -> None:
            self._collective_depth += 1
            if self._collective_depth == 1:
                self._rank.enter("gather" if self._in_logits else "nccl")

        def left(*_: Any, **__: Any) -> None:
            self._collective_depth -= 1
            if self._collective_depth:
                return
            if self._in_logits:
                self._rank.enter("logits")
            else:
                self._rank.leave()

        # The communicator runs inside an opaque operation, so on a GPU these marks are captured with the graph.
        communicator = group.device_communicator
        for method in COLLECTIVES:
            if method == "all_reduce" or hasattr(communicator, method):
                instrument.watch(communicator, method, before=entering, after=left, failed=left, unless=is_compiling)

    def _executing(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        step = getattr(scheduler_output, STEP_ATTRIBUTE, None)
        self._in_step = step is not None
        self._in_logits = False
        if step is not None:
            self._rank.begin(step)

    def _executed(self, output: Any, *_: Any, **__: Any) -> None:
        # Without an output, the loop goes on to ask for the tokens.
        if output is not None:
            self._end()
        elif self._in_step:
            self._rank.pause()

    def _sampling(self, *_: Any, **__: Any) -> None:
        if self._in_step:
            self._rank.enter("sample")

    def _computing_logits(self, *_: Any, **__: Any) -> None:
        self._in_logits = True
        self._rank.enter("lm_head")

    def _computed_logits(self, *_: Any, **__: Any) -> None:
        self._in_logits = False
        self._rank.enter("sample")

    def _end(self, *_: Any, **__: Any) -> None:
        if self._in_step:
            self._rank.end()
        self._in_step = False
