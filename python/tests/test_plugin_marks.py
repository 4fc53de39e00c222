"""The marks that the plugins make in a model, as they come out of graphs that were captured before any step."""

from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import pytest
from fake_device import Device
from fake_watcher import FakeWatcher
from stepwatch._plugin.hooks import Instrument
from stepwatch._plugin.layers import Layer
from stepwatch._plugin.marks import RankMarks
from stepwatch.cuda import CudaRank

HYBRID = ["linear_attn", "linear_attn", "linear_attn", "full_attn"] * 8
# Milliseconds.
PROJECTION = 1
ATTENTION = {"full_attn": 10, "linear_attn": 20}
MLP = 100
COLLECTIVE = 1000


class Model:
    """`collectives` is how many of each layer's two go through the communicator."""

    def __init__(self, device: Device, phases: list[str], collectives: int) -> None:
        self.device = device
        self.collectives = collectives
        self.is_compiling = False
        self.communicator = SimpleNamespace(all_reduce=lambda: device.compute(COLLECTIVE))
        self.layers = [Layer(None, self.mixer(phase), phase) for phase in phases]
        self.around_attention: Callable[[Callable[[], None]], None] = lambda attend: attend()

    def mixer(self, phase: str) -> Any:
        return SimpleNamespace(attend=lambda: self.device.compute(ATTENTION[phase]))

    def forward(self) -> None:
        self.device.compute(PROJECTION)
        self.reduce(1)
        for layer in self.layers:
            self.device.compute(PROJECTION)
            self.around_attention(layer.mixer.attend)
            self.device.compute(PROJECTION)
            self.reduce(1)
            self.device.compute(MLP)
            self.reduce(2)
        self.device.compute(PROJECTION)

    def reduce(self, number: int) -> None:
        if number <= self.collectives:
            self.communicator.all_reduce()

    def watched(self) -> RankMarks:
        marks = RankMarks(CudaRank(), is_compiling=lambda: self.is_compiling)
        instrument = Instrument("everything")
        marks.watch_collective(instrument, self.communicator, "all_reduce")
        marks.watch_forward(instrument, self)
        parallel = self.collectives > 0
        marks.watch_attention(
            instrument, self.layers, lambda layer: [(layer.mixer, "attend")], tensor_parallel=parallel
        )
        return marks

    def capture(self, mode: str) -> Callable[[], None]:
        """A function that runs the model as an engine does in this mode."""
        if mode == "eager":
            return self.forward
        steps: list[Callable[[], None]] = []

        def end_piece() -> None:
            piece = self.device.graph or []
            steps.append(lambda: self.device.replay(piece))

        def between_pieces(attend: Callable[[], None]) -> None:
            end_piece()
            self.device.graph = None
            attend()
            steps.append(attend)
            self.device.graph = []

        def replay() -> None:
            for step in steps:
                step()

        if mode == "piecewise":
            self.around_attention = between_pieces
        with self.device.capture():
            self.forward()
            end_piece()
        return replay


@pytest.fixture
def device(monkeypatch: pytest.MonkeyPatch) -> Device:
    fake = Device()
    fake.install(monkeypatch)
    return fake


def run_steps(watcher: FakeWatcher, marks: RankMarks, run: Callable[[], None]) -> tuple[Counter[str], Any]:
    """The milliseconds in each activity, and `sampled`. All steps must give the same."""
    for step in range(3):
        marks.begin(step)
        run()
        marks.end()
    first, *others = watcher.wait_for("spans", 3)
    assert all(other | {"step": 0} == first for other in others)
    totals: Counter[str] = Counter()
    for name, ns in first["spans"]:
        totals[name] += ns // 10**6
    return totals, first.get("sampled")


@pytest.mark.parametrize("mode", ["full", "piecewise", "eager"])
def test_on_one_rank_the_attention_operations_bound_the_phases(watcher: FakeWatcher, device: Device, mode: str) -> None:
    model = Model(device, HYBRID, collectives=0)
    totals, sampled = run_steps(watcher, model.watched(), model.capture(mode))
    assert sampled == {"full_attn": [3, 8], "linear_attn": [3, 24], "mlp": [6, 32]}
    assert (totals["full_attn"], totals["linear_attn"], totals["mlp"]) == (3 * 10, 3 * 20, 6 * (MLP + 2 * PROJECTION))
    assert totals.total() == 8 * 10 + 24 * 20 + 32 * MLP + 66 * PROJECTION


@pytest.mark.parametrize("mode", ["full", "piecewise", "eager"])
def test_on_several_the_collectives_do_and_few_are_stamped(watcher: FakeWatcher, device: Device, mode: str) -> None:
    model = Model(device, ["full_attn"] * 80, collectives=2)
    totals, sampled = run_steps(watcher, model.watched(), model.capture(mode))
    assert sampled == {"full_attn": [3, 80], "mlp": [3, 80]}
    assert (totals["full_attn"], totals["mlp"]) == (3 * (10 + 2 * PROJECTION), 3 * MLP)
    # The first collective, those of the timed layers and those of the layer before them.
    assert totals["nccl"] == (1 + 6 + 2) * COLLECTIVE
    assert watcher.received("spans")[0]["spans"][:2] == [["forward", 10**6], ["nccl", 10**9]]


@pytest.mark.parametrize("collectives", [0, 2])
def test_full_stamps_time_every_layer(
    watcher: FakeWatcher, device: Device, monkeypatch: pytest.MonkeyPatch, collectives: int
) -> None:
    monkeypatch.setenv("STEPWATCH_STAMPS", "full")
    model = Model(device, HYBRID, collectives)
    totals, sampled = run_steps(watcher, model.watched(), model.capture("full"))
    assert sampled is None
    assert totals["mlp"] == 32 * (MLP if collectives else MLP + 2 * PROJECTION)
    assert totals["nccl"] == (65 * COLLECTIVE if collectives else 0)


def test_a_layer_with_an_unseen_collective_has_no_phases(watcher: FakeWatcher, device: Device) -> None:
    model = Model(device, HYBRID, collectives=1)
    totals, sampled = run_steps(watcher, model.watched(), model.capture("full"))
    assert (set(totals), sampled) == ({"forward", "nccl"}, {})


def test_the_last_layers_mlp_ends_with_the_forward_pass(watcher: FakeWatcher, device: Device) -> None:
    model = Model(device, ["full_attn"] * 3, collectives=0)
    marks = model.watched()
    graph = model.capture("full")

    def run() -> None:
        graph()
        device.compute(7)

    totals, _ = run_steps(watcher, marks, run)
    assert totals["mlp"] == 3 * (MLP + 2 * PROJECTION)


def test_a_collective_inside_attention_does_not_end_the_mixer(watcher: FakeWatcher, device: Device) -> None:
    model = Model(device, ["full_attn"] * 8, collectives=2)
    for layer in model.layers:
        layer.mixer.attend = lambda: model.reduce(1)
    totals, _ = run_steps(watcher, model.watched(), model.capture("full"))
    assert totals["mlp"] == 3 * MLP


@pytest.mark.usefixtures("watcher")
def test_nothing_is_marked_while_the_model_is_traced(device: Device) -> None:
    model = Model(device, ["full_attn"] * 4, collectives=2)
    marks = model.watched()
    model.is_compiling = True
    marks.begin(0)
    stamps = device.cursor
    model.forward()
    assert device.cursor == stamps


def test_a_collective_that_raised_hides_no_later_one(
    watcher: FakeWatcher, device: Device, monkeypatch: pytest.MonkeyPatch
) -> None:
    model = Model(device, ["full_attn"] * 8, collectives=2)
    marks = model.watched()
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(device, "compute", lambda _: 1 / 0)
        model.reduce(1)
    totals, _ = run_steps(watcher, marks, model.capture("full"))
    assert totals["nccl"] == 9 * COLLECTIVE


def test_a_drafter_that_shares_the_targets_layers_has_no_marks(watcher: FakeWatcher, device: Device) -> None:
    model = Model(device, ["full_attn"] * 4, collectives=2)
    marks = model.watched()
    drafter = SimpleNamespace(capture=lambda: model.capture("full"), propose=lambda graph: graph())
    for method in ("capture", "propose"):
        marks.watch_drafter(Instrument("drafts"), drafter, method)
    target_graph = model.capture("full")
    draft_graph = drafter.capture()

    def run() -> None:
        target_graph()
        drafter.propose(draft_graph)

    totals, sampled = run_steps(watcher, marks, run)
    assert sampled == {"full_attn": [3, 4], "mlp": [3, 4]}
    assert 2 * totals["draft"] == totals.total()
