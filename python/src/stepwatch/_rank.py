"""A rank's marks, on the host's clock."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic_ns

from ._marks import BEGIN, LEAVE, PAUSE, Mark
from ._reporter import Reporter
from ._spans import MAX_MARKS, Layers, SpanBuilder
from ._wire import Fields


class Rank(Reporter):
    """One of an engine's `ranks`, for work that is done when its call returns. For a GPU, see `stepwatch.cuda`.

    One thread makes the marks. Those outside a step are ignored. With `gpu_uuid`, as `nvidia-smi -L` gives it, the
    rank also reports that device's throttling.
    """

    _CLOCK = "host"

    def __init__(
        self,
        rank: int = 0,
        ranks: int = 1,
        *,
        engine: str | None = None,
        device: str | None = None,
        gpu_uuid: str | None = None,
        run: str | None = None,
        replica: int | None = None,
    ) -> None:
        hello = {"role": "rank", "rank": rank, "ranks": ranks, "device": device, "clock": self._CLOCK}
        super().__init__(hello | {"run": run, "replica": replica}, engine, gpu_uuid)
        self._span_builder = SpanBuilder()
        self._step: int | None = None
        self._marks: list[Mark] | None = None
        self._last_ns: int | None = None
        # The step and its marks are one tuple, so that the sender's thread never sees a step with another's marks.
        self._latest: tuple[int, list[Mark] | None] | None = None

    def set_layout(self, phases: Sequence[str]) -> None:
        """Names the segments around a step's `nccl` collectives, for a compiled model with no marks between them.

        A step with another number of segments stays `forward`.
        """
        self._span_builder.layout = tuple(phases)

    def set_layers(self, counts: Mapping[str, int], *, every_collective: bool = False) -> None:
        """Says that only some layers may be marked, so that their phases are reported as sampled.

        `counts` is how many of the model's layers have `full_attn`, `linear_attn` and `mlp`. Enter a mixer's phase
        once in each timed layer, and time that layer's MLP too.
        """
        self._span_builder.layers = Layers(dict(counts), every_collective)

    def begin(self, step: int | None) -> None:
        """Starts a step, in `forward`. One that has not ended is dropped. An idle replica's dummy step is None."""
        if self._sender is None:
            return
        self._sender.monitor.claim_thread()
        self._sender.start()
        if self._marks is not None:
            self._sender.count_dropped(1)
        self._marks = [(BEGIN, monotonic_ns())]
        self._step = step
        if step is not None:
            self._latest = (step, self._marks)

    def enter(self, activity: str) -> None:
        """Ends the activity in progress and starts this one, with one reading of the clock."""
        marks = self._marks
        if marks is not None and len(marks) < MAX_MARKS:
            marks.append((activity, monotonic_ns()))

    def stage(self, activity: str) -> None:
        """As `enter`, for the few marks around the model and not inside it, which a GPU can take more cheaply."""
        self.enter(activity)

    def leave(self) -> None:
        """Ends a collective, and goes back to the activity before it."""
        self.enter(LEAVE)

    def pause(self) -> None:
        """Leaves out the time until the next `enter`, in which the rank only waits for the loop."""
        self.enter(PAUSE)

    def end(self, *, graph: str | None = None, lockstep: tuple[int, int] | None = None) -> None:
        """`graph` is `full`, `piecewise` or `eager`. `lockstep` is the replicas' round, and this one's tokens in it."""
        marks = self._marks
        if marks is None:
            return
        marks.append((PAUSE, monotonic_ns()))
        self._marks = None
        self._last_ns = marks[-1][1] - marks[0][1]
        if self._step is not None:
            self._latest = (self._step, None)
        if self._sender is not None:
            self._sender.monitor.stacks.recent_steps_ns.append(self._last_ns)
            self._sender.put(partial(self._span_builder.report, self._step, marks, graph, lockstep), len(marks))

    def last_duration(self) -> Callable[[], int | None]:
        """A function that gives the nanoseconds of the step that was last ended, or None while the device is in it."""
        ns = self._last_ns
        return lambda: ns

    def _poll(self) -> Fields | None:
        if self._latest is None:
            return None
        step, marks = self._latest
        return {"step": step, "done": True} if marks is None else self._span_builder.position(step, marks.copy())

    def _working_since(self) -> int | None:
        marks = self._marks
        return None if marks is None or marks[-1][0] is PAUSE else marks[0][1]
