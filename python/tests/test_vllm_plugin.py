"""How the plugin fails. What it reports is proved on the real vLLM, in the repository's tests/vllm."""

import asyncio
import sys
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

import pytest
import stepwatch.vllm
from conftest import Clock
from fake_watcher import FakeWatcher
from stepwatch import Loop
from stepwatch._connection import Connection
from stepwatch._plugin.identity import INHERITED_RUN
from stepwatch.vllm import _scheduler, _uniproc
from stepwatch.vllm._admissions import AdmissionWatch
from stepwatch.vllm._engine import INHERITED_REPLICAS, Instrument, _configured, identity
from stepwatch.vllm._frontend import FrontendWatch, client_ids
from stepwatch.vllm._http import RouteWatch
from stepwatch.vllm._scheduler import SchedulerWatch
from stepwatch.vllm._settings import settings


@pytest.fixture(autouse=True)
def no_vllm(monkeypatch: pytest.MonkeyPatch, fresh_process: None) -> None:
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr(stepwatch.vllm, "_registered", False)
    monkeypatch.setenv(INHERITED_RUN, "inherited")
    monkeypatch.setenv(INHERITED_REPLICAS, "1")


def decoding(*keys: str) -> Any:
    """The least of a scheduler's output that gives a step."""
    return SimpleNamespace(
        total_num_scheduled_tokens=len(keys),
        num_scheduled_tokens=dict.fromkeys(keys, 1),
        scheduled_new_reqs=[],
        scheduled_spec_decode_tokens={},
        preempted_req_ids=None,
    )


def test_without_an_address_it_never_looks_for_vllm(caplog: pytest.LogCaptureFixture) -> None:
    stepwatch.vllm.register()
    assert not caplog.messages


@pytest.mark.usefixtures("watcher")
def test_each_missing_hook_is_said_once(caplog: pytest.LogCaptureFixture) -> None:
    stepwatch.vllm.register()
    stepwatch.vllm.register()
    left_out = [message.split(", ")[1].split(" will be left out")[0] for message in caplog.messages]
    assert left_out == [
        "the run's id",
        "ranks",
        "steps",
        "the requests of AsyncLLM",
        "the requests of LLMEngine",
        "orderly stops with several API servers",
    ]


@pytest.mark.parametrize("when", ["before", "after", "failed"])
def test_a_hooks_error_stays_ours_and_vllms_stays_its_own(caplog: pytest.LogCaptureFixture, when: str) -> None:
    owner = SimpleNamespace(invert=lambda number: 1 / number)
    hooks: dict[str, Any] = {when: lambda first, *_: first.missing}
    Instrument("inverses").watch(owner, "invert", **hooks)
    assert [owner.invert(2), owner.invert(number=4)] == [0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        owner.invert(0)
    assert len(caplog.messages) == 1


def test_a_step_that_runs_on_the_schedulers_thread_is_not_charged_to_the_one_before(
    watcher: FakeWatcher, clock: Clock, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(_scheduler, "monotonic_ns", lambda: clock.ms * 10**6)
    scheduler = SimpleNamespace(
        schedule=lambda: decoding("a"),
        update_from_output=lambda scheduled, tokens: None,
    )
    SchedulerWatch(scheduler, Loop(), runs_model=True).attach()
    quick, slow = scheduler.schedule(), scheduler.schedule()
    clock.ms += 300
    scheduler.update_from_output(quick, None)
    scheduler.update_from_output(slow, None)
    assert [step["wall_ns"] for step in watcher.wait_for("step", 2)] == [0, 300 * 10**6]


@pytest.mark.parametrize(
    ("launched", "device_ms", "end_ms"), [(2, 10, 1010), (2, 30, None), (2, None, None), (1, 10, None)]
)
def test_a_step_ends_early_only_if_the_device_finished_it_during_the_next_launch(
    monkeypatch: pytest.MonkeyPatch, launched: int, device_ms: int | None, end_ms: int | None
) -> None:
    monkeypatch.setattr(_uniproc, "monotonic_ns", lambda: 1020 * 10**6)
    launches = _uniproc.Launches()
    for step in range(launched):
        launches.returned(step, lambda: device_ms and device_ms * 10**6)
    assert launches.early_end(0, running_since=1000 * 10**6) == (end_ms and end_ms * 10**6)


def test_a_pause_in_the_next_launch_is_the_next_steps_time(
    watcher: FakeWatcher, clock: Clock, monkeypatch: pytest.MonkeyPatch
) -> None:
    """The device takes 10 ms for each step, and the host 2 ms to launch one, but 1,002 ms to launch the third."""
    for module in (_scheduler, _uniproc):
        monkeypatch.setattr(module, "monotonic_ns", lambda: clock.ms * 10**6)
    scheduler = SimpleNamespace(
        schedule=lambda: decoding("a"),
        update_from_output=lambda scheduled, tokens: None,
        get_request_counts=lambda: (1, 0),
    )
    launches = _uniproc.Launches()
    SchedulerWatch(scheduler, Loop(), launches=launches).attach()
    in_flight = []
    device_ends = 0
    for step, pause in enumerate([0, 0, 1000, 0, 0, 0]):
        scheduled = scheduler.schedule()
        device_begins = max(device_ends, clock.ms)
        device_ends = max(device_begins, clock.ms + pause) + 10
        clock.ms += 2 + pause
        launches.returned(step, partial(int, (device_ends - device_begins) * 10**6))
        in_flight.append((scheduled, device_ends))
        if len(in_flight) == 2:
            oldest, ends = in_flight.pop(0)
            clock.ms = max(clock.ms, ends)
            scheduler.update_from_output(oldest, None)
    assert [step["wall_ns"] // 10**6 for step in watcher.wait_for("step", 5)] == [10, 10, 1000, 10, 10]


def test_only_a_living_engine_says_that_it_is_stopping_and_before_it_stops(
    watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch
) -> None:
    class Engine:
        errored = True

        def shutdown(self) -> None:
            # The sender's thread is cut off here, as a kill would.
            if not self.errored:
                monkeypatch.setattr(Connection, "write", lambda *_: None)

    engine = Engine()
    methods = dict.fromkeys(["add_request", "process_outputs", "abort_requests", "propagate_error"], print)
    FrontendWatch(SimpleNamespace(**methods)).attach(engine)
    engine.shutdown()
    watcher.wait_for_batches()
    assert not watcher.received("stopping")
    engine.errored = False
    engine.shutdown()
    assert watcher.wait_for("stopping") == [{}]


def test_a_scheduler_that_lacks_the_rest_still_reports_steps(
    watcher: FakeWatcher, caplog: pytest.LogCaptureFixture
) -> None:
    scheduler = SimpleNamespace(
        schedule=lambda: decoding("a", "b"),
        update_from_output=lambda scheduled, tokens: tokens,
        get_request_counts=lambda: (2, 0),
    )
    SchedulerWatch(scheduler, Loop()).attach()
    for _ in range(3):
        assert scheduler.update_from_output(scheduler.schedule(), "tokens") == "tokens"
    steps = watcher.wait_for("step", 3)
    assert [(step["step"], step["kind"], step["rows"]) for step in steps] == [(n, "decode", 2) for n in range(3)]
    assert not {"waiting", "decode", "decode_context"} & steps[0].keys()
    assert watcher.received("load")[0] == {"running": 2, "waiting": 0}
    assert sum("the requests in each step will be left out" in message for message in caplog.messages) == 1


def test_choices_share_their_arrival_and_failures_and_refusals_end_requests(watcher: FakeWatcher) -> None:
    def refuse(n: int) -> None:
        raise OverflowError

    def nothing(*_: Any) -> None:
        """The states are already in place."""

    states = dict.fromkeys(["0_a", "1_a"], SimpleNamespace(prompt_len=3))
    methods = dict.fromkeys(["add_request", "process_outputs", "abort_requests", "propagate_error"], nothing)
    processor = SimpleNamespace(request_states=states, **methods)
    engine = SimpleNamespace(check_admission=refuse)
    FrontendWatch(processor).attach(engine)
    arrival = time.time()
    for key in states:
        processor.add_request(SimpleNamespace(request_id=key, external_req_id="chatcmpl-a", arrival_time=arrival))
    processor.propagate_error(RuntimeError())
    with pytest.raises(OverflowError):
        engine.check_admission(1)

    assert [end["outcome"] for end in watcher.wait_for("ended", 3)] == ["error", "error", "rejected"]
    first, second, _ = watcher.received("arrived")
    assert (first["id"], first["at"]) == (second["id"], second["at"])


@pytest.mark.parametrize(
    ("external", "ids"),
    [
        ("cmpl-order-12-0", ("order-12", "cmpl-order-12")),
        ("chatcmpl-order-12", ("order-12", "chatcmpl-order-12")),
        ("cmpl-0123456789abcdef-3", ("cmpl-0123456789abcdef", "0123456789abcdef")),
        ("resp_0123456789abcdef_1", ("resp_0123456789abcdef", None)),
        ("17", ("17", None)),
    ],
)
def test_ids_are_those_that_the_client_saw(external: str, ids: tuple[str, str | None]) -> None:
    assert client_ids(external) == ids


def configuration(**changes: object) -> Any:
    parallel = {
        "distributed_executor_backend": "mp",
        "nnodes": 1,
        "data_parallel_backend": "mp",
        "data_parallel_size": 1,
        "data_parallel_size_local": 1,
        "data_parallel_index": 0,
    }
    return SimpleNamespace(parallel_config=SimpleNamespace(**parallel | changes))


@pytest.mark.parametrize(
    ("changes", "run", "replica"),
    [
        ({}, "inherited", None),
        ({"nnodes": 2}, None, None),
        ({"distributed_executor_backend": "ray"}, None, None),
        ({"data_parallel_size": 2, "data_parallel_size_local": 2}, "inherited", 0),
        ({"data_parallel_size": 2}, None, 0),
    ],
)
def test_only_processes_with_one_parent_share_a_run(changes: dict[str, object], run: str, replica: int) -> None:
    _configured(configuration(**changes))
    # The first replica of a dense model has the configuration of an engine with no others.
    assert identity(configuration()) == {"run": run, "replica": replica}


def test_a_request_that_is_aborted_because_the_engine_died_is_an_error(watcher: FakeWatcher) -> None:
    class Engine:
        errored = False

    states = dict.fromkeys("ab", SimpleNamespace(prompt_len=3))
    methods = dict.fromkeys(["add_request", "process_outputs", "propagate_error"], lambda *_: None)
    processor = SimpleNamespace(request_states=states, abort_requests=states.pop, **methods)
    engine = Engine()
    FrontendWatch(processor).attach(engine)
    for key, engine.errored in (("a", False), ("b", True)):
        processor.add_request(SimpleNamespace(request_id=key, external_req_id=key, arrival_time=time.time()))
        processor.abort_requests(key)
    assert [end["outcome"] for end in watcher.wait_for("ended", 2)] == ["cancelled", "error"]


@pytest.mark.parametrize(
    ("boundary", "attention_group", "reason"), [(512, 0, "no_state"), (0, 0, "evicted"), (0, None, None)]
)
def test_a_hybrid_model_lacked_a_state_only_if_it_had_the_kv(
    boundary: int, attention_group: int | None, reason: str | None
) -> None:
    scheduler = SimpleNamespace(
        has_mamba_layers=True,
        connector=None,
        vllm_config=SimpleNamespace(speculative_config=None),
        kv_cache_manager=SimpleNamespace(coordinator=SimpleNamespace(full_attention_group_id=attention_group)),
    )
    request = SimpleNamespace(shared_prefix_boundary=boundary)
    assert AdmissionWatch(scheduler, Loop())._uncached_reason(request) == reason


def test_a_setting_that_is_a_path_is_never_sent(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    config = SimpleNamespace(model_config=SimpleNamespace(quantization="/home/me/mine.py", enforce_eager=False))
    assert settings(config) == {"enforce-eager": "false"}


def test_requests_that_overlap_each_keep_their_own_tier_and_trace() -> None:
    class Serving:
        async def _check_model(self, request: object) -> None:
            await asyncio.sleep(0)

        async def _get_trace_headers(self, headers: dict[str, str]) -> None:
            await asyncio.sleep(0)

        async def serve(self, request_id: str, tier: object, headers: dict[str, str]) -> None:
            await self._check_model(SimpleNamespace(service_tier=tier))
            await self._get_trace_headers(headers)
            engine.generate("a prompt", None, request_id)

    async def serve_all() -> None:
        requests = [("a", "chat", {"traceparent": "p"}), ("b", "batch", {}), ("c", 7, {"tracestate": "s" * 100_000})]
        await asyncio.gather(*(Serving().serve(*request) for request in requests))

    engine = SimpleNamespace(generate=lambda *_: None)
    routes = RouteWatch()
    routes.attach(Serving, engine, Instrument("tiers"))
    asyncio.run(serve_all())
    assert [routes.fields(name) for name in "abc"] == [{"tier": "chat", "traceparent": "p"}, {"tier": "batch"}, {}]
