"""Marking a rank's stages, collectives and layers from hooks on its model.

No Python runs in a compiled model, except inside opaque operations such as attention and the collectives, and none at
all in a CUDA graph. So each hook must decide, as a graph is captured, on the marks that are right for every replay. What
a hook does therefore depends only on the hooks before it in the same forward pass, and never on the step.
"""

import importlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from .._environment import variable, warn_once
from .._marks import ACROSS_REPLICAS, INSIDE, LEAVE, PAUSE
from .._rank import Rank
from ..cuda import CudaRank
from .hooks import Hook, Instrument
from .identity import Identity
from .layers import Layer, sample_layers

# The owners and names of the methods that a layer's opaque attention operation may call.
AttentionMethods = Callable[[Layer], Iterable[tuple[object, str]]]
# Which of the collectives from here on are timed.
_Timed = Literal["none", "first", "all"]


def profiles() -> bool:
    """Whether anything is marked inside the forward pass."""
    return variable("SMILE_DECODE_PROFILE") != "0"


def make_marks(number: int, ranks: int, device: Any, identity: Identity) -> "RankMarks":
    """`device` is a `torch.device` or its name. If it is a GPU it must be the current one, with no graph captured yet."""
    name = str(device)
    if name.startswith("cpu"):
        rank = Rank(number, ranks, device="cpu", **identity)
    else:
        rank = CudaRank(number, ranks, device=name, stamps=profiles(), **identity)
    return RankMarks(rank, importlib.import_module("torch.compiler").is_compiling)


def _stamps_every_layer() -> bool:
    choice = variable("STEPWATCH_STAMPS")
    if choice not in (None, "sampled", "full"):
        warn_once(f"STEPWATCH_STAMPS is {choice!r}, not sampled or full, so layers are sampled")
    return choice == "full"


class RankMarks:
    """The plugin calls `begin`, `stage`, `pause` and `end` in each step, and the `watch_` methods once.

    For an uncompiled model on the CPU, call `watch_modules`. For any other, call `watch_forward` and then
    `watch_attention`. Leave out `watch_modules` and `watch_attention` if the collectives could not be watched, or the
    time spent waiting in them would count towards a phase.
    """

    def __init__(self, rank: Rank, is_compiling: Callable[[], bool]) -> None:
        self.rank = rank
        self._is_compiling = is_compiling
        self._timed_at_start: _Timed = "all"
        self._timed: _Timed = "none"
        self._in_logits = False
        self._in_drafter = False
        self._collective_depth = 0
        self._attention_depth = 0
        self._collective_is_timed = False
        self._last_mark: str | None = None

    def begin(self, step: int | None) -> None:
        """A dummy step of an idle replica has no number."""
        # A multimodal model's embedding, with its collective, comes before its forward pass.
        self._timed = self._timed_at_start
        self._in_logits = False
        self.rank.begin(step)

    def stage(self, activity: str) -> None:
        """Starts `forward`, `sample` or `draft`, from outside any graph."""
        self._timed = self._timed_at_start if activity == "forward" else "none"
        self.rank.stage(activity)

    def pause(self) -> None:
        self.stage(PAUSE)

    def end(self, graph: str | None = None, lockstep: tuple[int, int] | None = None) -> None:
        """The arguments are those of `Rank.end`."""
        self._timed = "none"
        self.rank.end(graph=graph, lockstep=lockstep)

    def watch_collective(
        self, instrument: Instrument, owner: object, method: str, *, across_replicas: bool = False
    ) -> None:
        """One collective may call another, and only the outermost counts."""
        mark = ACROSS_REPLICAS if across_replicas else "nccl"

        def entering(*_: Any, **__: Any) -> None:
            self._collective_depth += 1
            if self._collective_depth > 1:
                return
            # Some attention operations have a collective inside, which would be taken for the end of the mixer.
            self._collective_is_timed = self._timed != "none" and not self._attention_depth and not self._in_drafter
            if self._in_logits:
                self.rank.stage("gather")
            elif self._collective_is_timed:
                self.rank.enter(mark)

        def left(*_: Any, **__: Any) -> None:
            self._collective_depth -= 1
            if self._collective_depth:
                return
            if self._in_logits:
                self.rank.stage("logits")
            elif self._collective_is_timed:
                self.rank.enter(LEAVE)
                if self._timed == "first":
                    self._timed = "none"

        instrument.watch(owner, method, before=entering, after=left, failed=left, unless=self._is_compiling)

    def watch_replica_sync(
        self, instrument: Instrument, owner: object, method: str, synced: Callable[[], None]
    ) -> None:
        """The method is a collective of the replicas' hosts, before each forward pass. `synced` is called after it."""

        def entering(*_: Any, **__: Any) -> None:
            self.rank.stage(ACROSS_REPLICAS)

        def left(*_: Any, **__: Any) -> None:
            self.stage("forward")
            synced()

        instrument.watch(owner, method, before=entering, after=left, unless=self._is_outside_target)

    def watch_logits(self, instrument: Instrument, owner: object, method: str) -> None:
        """The method computes the logits and gathers them. What follows it is `sample`."""

        def computing(*_: Any, **__: Any) -> None:
            self._in_logits = True
            self.stage("lm_head")

        def computed(*_: Any, **__: Any) -> None:
            self._in_logits = False
            self.stage("sample")

        hooks = {"before": computing, "after": computed, "failed": computed}
        instrument.watch(owner, method, unless=self._is_outside_target, **hooks)

    def watch_drafter(self, instrument: Instrument, owner: object, method: str) -> None:
        """The method runs or captures a drafter, in which nothing is marked. `draft` lasts until the next stage."""

        def entering(*_: Any, **__: Any) -> None:
            self._in_drafter = True
            self.stage("draft")

        def left(*_: Any, **__: Any) -> None:
            self._in_drafter = False

        instrument.watch(owner, method, before=entering, after=left, failed=left, unless=self._is_outside_target)

    def watch_modules(self, instrument: Instrument, decoder: Any, layers: Sequence[Layer]) -> None:
        """Marks every phase of every layer."""

        def mark(phase: str) -> Hook:
            def enter(*_: Any, **__: Any) -> None:
                if not self._in_drafter:
                    self.rank.enter(phase)

            return enter

        instrument.watch(decoder, "forward", before=mark("embed"))
        for layer in layers:
            # From the layer's start, and from the mixer's end, so that each phase has its input norm.
            final_norm = mark("lm_head") if layer is layers[-1] else None
            instrument.watch(layer.module, "forward", before=mark(layer.phase), after=final_norm)
            instrument.watch(layer.mixer, "forward", after=mark("mlp"))

    def watch_forward(self, instrument: Instrument, owner: object, method: str = "forward") -> None:
        """The method runs the model. From now on, only the first collective and those of the timed layers are marked."""
        self._timed_at_start = "all" if _stamps_every_layer() else "first"
        self.rank.set_layers({}, every_collective=self._timed_at_start == "all")

        def starting(*_: Any, **__: Any) -> None:
            self._timed = self._timed_at_start

        def ended(*_: Any, **__: Any) -> None:
            self._timed = "none"
            if self._last_mark is not None:
                self.rank.enter(self._last_mark)

        instrument.watch(owner, method, before=starting, after=ended, unless=self._is_outside_target)

    def watch_attention(
        self, instrument: Instrument, layers: Sequence[Layer], methods: AttentionMethods, *, tensor_parallel: bool
    ) -> None:
        """With tensor parallelism the collectives bound the phases, and without it the attention operations do."""
        every_layer = self._timed_at_start == "all"
        timed = set(range(len(layers))) if every_layer else sample_layers(layers)
        hooks = []
        for number, layer in enumerate(layers):
            # A timed mixer starts at the last collective of the layer before, and a timed MLP ends in the layer after.
            precedes = tensor_parallel and number + 1 in timed
            is_marked = number in timed or precedes or number - 1 in timed
            if not is_marked and number > 0:
                continue
            phase = layer.phase if number in timed else "forward"
            start = (INSIDE[phase] if tensor_parallel else phase) if is_marked else None
            end = "mlp" if number in timed and not tensor_parallel else None
            collectives: _Timed = "all" if number in timed or precedes else "none"
            hooks.append((list(methods(layer)), self._attention_hooks(start, end, collectives)))
        # Nothing is hooked until every method has been found, since a layer with no marks would lengthen another.
        for found, (entering, left) in hooks:
            for owner, method in found:
                instrument.watch(
                    owner, method, before=entering, after=left, failed=left, unless=self._is_outside_target
                )
        if len(layers) - 1 in timed:
            self._last_mark = INSIDE["forward"] if tensor_parallel else "forward"
        counts = Counter(layer.phase for layer in layers)
        self.rank.set_layers({**counts, "mlp": len(layers)}, every_collective=every_layer)

    def _attention_hooks(self, start: str | None, end: str | None, collectives: _Timed) -> tuple[Hook, Hook]:
        def entering(*_: Any, **__: Any) -> None:
            self._attention_depth += 1
            self._timed = collectives
            if start is not None and self._attention_depth == 1:
                self.rank.enter(start)

        def left(*_: Any, **__: Any) -> None:
            self._attention_depth -= 1
            if end is not None and not self._attention_depth:
                self.rank.enter(end)

        return entering, left

    def _is_outside_target(self) -> bool:
        return self._is_compiling() or self._in_drafter
