"""How the plugin fails, and what only a GPU would run. The rest is proved on the real SGLang, in tests/sglang."""

import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pytest
import stepwatch.sglang
from conftest import Clock
from fake_watcher import FakeWatcher
from stepwatch import Loop, Rank
from stepwatch._plugin.identity import INHERITED_RUN
from stepwatch._plugin.marks import RankMarks
from stepwatch.sglang import _metadata, _steps
from stepwatch.sglang._engine import identity
from stepwatch.sglang._frontend import _Prompt, outcome_of
from stepwatch.sglang._ranks import RankWatch
from stepwatch.sglang._requests import RequestWatch
from stepwatch.sglang._steps import StepWatch


@pytest.fixture(autouse=True)
def no_sglang(monkeypatch: pytest.MonkeyPatch, fresh_process: None) -> None:
    monkeypatch.setitem(sys.modules, "sglang", None)
    monkeypatch.setattr(stepwatch.sglang, "_registered", False)
    monkeypatch.setenv(INHERITED_RUN, "inherited")


@dataclass
class Mode:
    name: str

    def __getattr__(self, question: str) -> Any:
        return lambda: question == f"is_{self.name}" or (question, self.name) == ("is_cuda_graph", "decode")


def decode_batch(step: int, *, speculates: bool = False) -> Any:
    return SimpleNamespace(
        forward_mode=Mode("decode"),
        forward_iter=step,
        dp_step_id=None,
        reqs=[SimpleNamespace(rid=rid, time_stats=None, seqlen=10, inflight_steps=0) for rid in "ab"],
        spec_algorithm=SimpleNamespace(is_none=lambda: not speculates),
        num_prefill_rows=lambda: 0,
    )


def context(decode_graphs: str = "full", prefill_graphs: str = "breakable") -> Any:
    graphs = SimpleNamespace(
        decode=SimpleNamespace(backend=decode_graphs), prefill=SimpleNamespace(backend=prefill_graphs)
    )
    return SimpleNamespace(
        get_parallel=lambda: SimpleNamespace(pp_size=1),
        get_spec=lambda: SimpleNamespace(speculative_num_draft_tokens=4),
        get_exec=lambda: SimpleNamespace(graph=SimpleNamespace(cuda_graph_config=graphs)),
    )


class GpuScheduler:
    """It has only what steps need, so the plugin must do without the rest."""

    device = "cuda"

    def __init__(self, device_ns: int | None = None) -> None:
        self.forward_ct = 0
        rank: Any = SimpleNamespace(last_duration=lambda: lambda: device_ns)
        loop = Loop()
        StepWatch(self, loop, RequestWatch(self, loop), rank, context()).attach()

    def get_next_batch_to_run(self, batch: Any) -> Any:
        return SimpleNamespace(batch_to_run=batch)

    def run_batch(self, batch: Any, work: Callable[[], None]) -> None:
        self.forward_ct += 1
        work()

    def process_batch_result(self, batch: Any, result: Any) -> None:
        """The requests are already up to date."""

    def launch(self, batch: Any, work: Callable[[], None] = lambda: None) -> Any:
        self.run_batch(self.get_next_batch_to_run(batch).batch_to_run, work)
        return batch


def gpu_rank(graphs: Any, *, fits_graph: bool = True, speculates: bool = False) -> Any:
    """A model worker whose marks are on the host's clock."""

    def forward_batch_generation(batch: Any) -> None:
        if speculates:
            drafter.draft()
        runner.forward(batch)
        if speculates:
            drafter._draft_extend_for_decode()

    runner = SimpleNamespace(device="cuda", forward=lambda _: SimpleNamespace(can_run_graph=fits_graph))
    drafter = SimpleNamespace(draft=lambda: time.sleep(0.01), _draft_extend_for_decode=lambda: None)
    worker = SimpleNamespace(
        forward_batch_generation=forward_batch_generation, model_runner=runner, draft_worker=drafter
    )
    scheduler = SimpleNamespace(
        tp_worker=worker,
        model_worker=worker,
        draft_worker=worker if speculates else None,
        is_generation=True,
        forward_ct=7,
    )
    assert RankWatch(scheduler, RankMarks(Rank(), lambda: False), graphs).attach_steps()
    return worker


def test_without_an_address_it_never_looks_for_sglang(caplog: pytest.LogCaptureFixture) -> None:
    stepwatch.sglang.register()
    assert not caplog.messages


@pytest.mark.usefixtures("watcher")
def test_each_missing_hook_is_said_once(caplog: pytest.LogCaptureFixture, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "sglang.srt.managers.scheduler", None)
    stepwatch.sglang.register()
    stepwatch.sglang.register()
    left_out = [message.split("with this SGLang, ")[1].split(" will be left out")[0] for message in caplog.messages]
    assert left_out == ["several choices and data-parallel requests", "steps", "ranks", "requests"]


@pytest.mark.parametrize(("device_ns", "slow_step"), [(10**6, 2), (None, 1)], ids=["computed", "still computing"])
def test_a_slow_launch_is_not_charged_to_a_step_that_the_device_had_finished(
    watcher: FakeWatcher, clock: Clock, monkeypatch: pytest.MonkeyPatch, device_ns: int | None, slow_step: int
) -> None:
    def slow_launch() -> None:
        clock.ms += 300

    monkeypatch.setattr(_steps, "monotonic_ns", lambda: clock.ms * 10**6)
    scheduler = GpuScheduler(device_ns)
    first = scheduler.launch(decode_batch(1))
    second = scheduler.launch(decode_batch(2), slow_launch)
    scheduler.process_batch_result(first, None)
    scheduler.process_batch_result(second, None)
    steps = watcher.wait_for("step", 2)
    assert [step["step"] for step in steps if step["wall_ns"] >= 0.25e9] == [slow_step]
    assert steps[1]["started"] == steps[0]["started"] + steps[0]["wall_ns"]


def test_a_verifying_step_has_its_drafts_and_their_acceptance(watcher: FakeWatcher) -> None:
    scheduler = GpuScheduler()
    batch = scheduler.launch(decode_batch(1, speculates=True))
    result = SimpleNamespace(num_correct_drafts_per_req_cpu=[3, 0], speculative_num_draft_tokens=None)
    scheduler.process_batch_result(batch, result)
    (step,) = watcher.wait_for("step")
    assert (step["kind"], step["rows"], step["tokens"], step["draft_tokens"]) == ("decode", 2, 8, 6)
    assert step["drafts"] == [["a", 3, 3], ["b", 3, 0]]


def test_the_drafter_has_its_own_time_on_both_sides_of_the_target(watcher: FakeWatcher) -> None:
    gpu_rank(context(), speculates=True).forward_batch_generation(decode_batch(7, speculates=True))
    (report,) = watcher.wait_for("spans")
    assert [name for name, _ in report["spans"][-4:]] == ["draft", "forward", "sample", "draft"]
    assert report["step"] == 7 and report["spans"][-4][1] >= 0.01e9


@pytest.mark.parametrize(
    ("mode", "backends", "fits_graph", "graph"),
    [
        ("decode", ("full", "breakable"), True, "full"),
        ("extend", ("full", "breakable"), True, "piecewise"),
        ("decode", ("full", "disabled"), False, "eager"),
        ("extend", ("full", "disabled"), False, None),
    ],
)
def test_a_step_falls_out_only_of_a_graph_that_its_kind_has(
    watcher: FakeWatcher, mode: str, backends: tuple[str, str], fits_graph: bool, graph: str | None
) -> None:
    batch = SimpleNamespace(forward_mode=Mode(mode), dp_step_id=None)
    gpu_rank(context(*backends), fits_graph=fits_graph).forward_batch_generation(batch)
    assert watcher.wait_for("spans")[0].get("graph") == graph


@pytest.mark.parametrize(
    ("status", "has_tokens", "outcome"),
    [
        (None, True, "cancelled"),
        (400, False, "invalid"),
        (503, False, "rejected"),
        (503, True, "error"),
        (500, False, "error"),
    ],
)
def test_an_aborts_status_gives_its_outcome(status: int | None, has_tokens: bool, outcome: str) -> None:
    assert outcome_of({"type": "abort", "status_code": status}, has_tokens) == outcome


def test_an_arrival_from_another_machine_is_moved_to_this_ones_clock() -> None:
    request = SimpleNamespace(time_stats=SimpleNamespace())
    _metadata.attach(request, ["a"], {"at": 5 * 10**9, "submitted": 6 * 10**9})
    assert _metadata.arrival(request) == {"at": 5 * 10**9, "submitted": 6 * 10**9}
    # That machine started 100 s later.
    getattr(request.time_stats, _metadata.ATTRIBUTE)["clock_offset"] += 100 * 10**9
    assert _metadata.arrival(request) == pytest.approx({"at": 105e9, "submitted": 106e9}, abs=_metadata.SAME_CLOCK_NS)


@pytest.mark.parametrize(("nodes", "run"), [(1, "inherited"), (2, None)])
def test_only_processes_with_one_parent_share_a_drawn_id(nodes: int, run: str | None) -> None:
    assert identity(SimpleNamespace(nnodes=nodes, num_dp_ranks=1), 0) == {"run": run, "replica": None}


def test_sglangs_dump_of_a_request_has_nothing_of_ours() -> None:
    assert b"stepwatch" not in pickle.dumps(_Prompt({"id": "a"}))
