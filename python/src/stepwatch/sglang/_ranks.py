"""A rank's steps, stages, collectives and layers, from SGLang's model worker."""

from collections.abc import Iterator
from typing import Any

from .._plugin.layers import Layer, find_layers
from .._plugin.marks import RankMarks, profiles
from ._engine import Instrument
from ._steps import tokens_in

GROUPS = ("tp_group", "attn_tp_group", "moe_tp_group", "moe_ep_group")
COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_gatherv",
    "reduce_scatter_tensor",
    "reduce_scatterv",
    "all_to_all_single",
)
ATTENTION_CLASSES = ("RadixAttention", "RadixLinearAttention")
# The methods that run the drafter of EAGLE, MTP or a standalone model, and the one that looks up n-grams.
DRAFTER_METHODS = ("draft", "_draft_extend_for_prefill", "_draft_extend_for_decode")
NGRAM_METHOD = "_prepare_for_speculative_decoding"
# SGLang's graph backends. A step of a kind that has no graphs has not fallen out of one.
GRAPHS = {"full": "full", "breakable": "piecewise", "tc_piecewise": "piecewise"}


class RankWatch:
    def __init__(self, scheduler: Any, marks: RankMarks, context: Any) -> None:
        self._scheduler = scheduler
        self._marks = marks
        self._context = context
        self._runner = scheduler.tp_worker.model_runner
        self._on_cpu: bool = self._runner.device == "cpu"
        self._graphs = Instrument("the steps that fall out of their graphs")
        self._graph: str | None = None
        self._lockstep: tuple[int, int] | None = None

    def attach_model(self) -> None:
        """The hooks inside the model, which must be there when its graphs are captured."""
        if not profiles():
            return
        collectives = Instrument("collectives")
        collectives.run(self._watch_collectives, collectives)
        logits = Instrument("the logits' time")
        logits.run(self._watch_logits, logits)
        phases = Instrument("the layers' phases")
        model = self._runner.model
        found = phases.run(lambda: find_layers(model, self._runner.model_config.num_hidden_layers))
        if self._runs_uncompiled_on_cpu():
            if found and collectives.works:
                self._marks.watch_modules(phases, *found)
            return
        # A prefill's graph has only the decoder in it.
        self._marks.watch_forward(collectives, found[0] if found else model)
        if found and collectives.works:
            tensor_parallel = self._context.get_parallel().tp_size > 1
            phases.run(self._marks.watch_attention, phases, found[1], _attention, tensor_parallel=tensor_parallel)

    def attach_steps(self) -> bool:
        """Says whether this rank can report, so that the loop does not wait for ranks that cannot."""
        scheduler = self._scheduler
        steps = Instrument("this rank's steps", on_failure=self._marks.end)
        # SGLang calls these with its forward stream as the current one, so that is where the marks go.
        method = "forward_batch_generation" if scheduler.is_generation else "forward_batch_embedding"
        steps.watch(scheduler.model_worker, method, before=self._starting, after=self._ended)
        stages = Instrument("the stages of a step")
        stages.watch(self._runner, "forward", after=self._forwarded)
        if scheduler.draft_worker is not None:
            drafts = Instrument("the drafts' time")
            drafts.run(self._watch_drafter, drafts)
        return steps.works

    def _runs_uncompiled_on_cpu(self) -> bool:
        return self._on_cpu and not self._context.get_context().config_leaf("enable_torch_compile")

    def _watch_collectives(self, instrument: Instrument) -> None:
        parallel = self._context.get_parallel()
        if parallel.tp_size == 1:
            return
        # Several of these are often the same object.
        groups = {id(group): group for group in (getattr(parallel, name) for name in GROUPS) if group.world_size > 1}
        for group in groups.values():
            across_replicas = parallel.attn_dp_size > 1 and group is not parallel.attn_tp_group
            for method in COLLECTIVES:
                self._marks.watch_collective(instrument, group, method, across_replicas=across_replicas)
        if self._on_cpu:
            return
        # These two never reach a group: the all-reduce that is fused with a norm, and a multicast of the logits.
        flashinfer = instrument.find("sglang.srt.layers.flashinfer_comm_fusion:_flashinfer_comm")
        if flashinfer is not None:
            self._marks.watch_collective(instrument, flashinfer, "allreduce_fusion")
        gatherer = instrument.find("sglang.srt.distributed.device_communicators.triton_symm_mem_ag:MultimemAllGatherer")
        self._marks.watch_collective(instrument, gatherer, "__call__")

    def _watch_logits(self, instrument: Instrument) -> None:
        if self._scheduler.is_generation:
            processor = instrument.find("sglang.srt.layers.logits_processor:LogitsProcessor")
            for module in self._runner.model.modules():
                if isinstance(module, processor):
                    self._marks.watch_logits(instrument, module, "forward")

    def _watch_drafter(self, instrument: Instrument) -> None:
        worker = self._scheduler.draft_worker
        methods = [(worker.draft_worker, name) for name in DRAFTER_METHODS] + [(worker, NGRAM_METHOD)]
        found = [(owner, name) for owner, name in methods if hasattr(owner, name)]
        if not found:
            raise LookupError(f"{type(worker).__name__} has no known method for drafting")
        instrument.watch(self._runner, "forward", before=lambda *_, **__: self._marks.stage("forward"))
        for owner, name in found:
            self._marks.watch_drafter(instrument, owner, name)

    def _starting(self, batch: Any, *_: Any, **__: Any) -> None:
        self._graph = None
        # Only replicas that share their MLPs wait for each other, and have this number.
        self._lockstep = None if batch.dp_step_id is None else (batch.dp_step_id, tokens_in(batch, self._context)[0])
        self._marks.begin(None if batch.forward_mode.is_idle() else self._scheduler.forward_ct)

    def _forwarded(self, output: Any, forward_batch: Any, *_: Any, **__: Any) -> None:
        if self._scheduler.is_generation:
            self._marks.stage("sample")
        if not self._on_cpu:
            self._graph = self._graphs.run(self._graph_of, output, forward_batch)

    def _graph_of(self, output: Any, forward_batch: Any) -> str | None:
        config = self._context.get_exec().graph.cuda_graph_config
        phase = config.decode if forward_batch.forward_mode.is_cuda_graph() else config.prefill
        graph = GRAPHS.get(phase.backend)
        return graph if graph is None or output.can_run_graph else "eager"

    def _ended(self, *_: Any, **__: Any) -> None:
        self._marks.end(self._graph, self._lockstep)


def _attention(layer: Layer) -> Iterator[tuple[object, str]]:
    """A mixer may have several of these modules, and call one or another as the batch requires."""
    modules = [module for module in layer.mixer.modules() if type(module).__name__ in ATTENTION_CLASSES]
    if not modules:
        raise LookupError(f"{type(layer.mixer).__name__} has none of SGLang's attention modules")
    return ((module, "forward") for module in modules)
