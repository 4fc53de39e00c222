"""What the plugin sends from two data-parallel replicas: apart, and in lockstep with their MLPs shared."""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest
from fake_watcher import FakeWatcher, wait_until
from sglang_server import Sglang, serving

FIXTURES = Path(__file__).parent.parent / "fixtures"
FLAGS = {
    "lockstep": [
        "--tp-size=2",
        "--attn-dp-size=2",
        # SGLang takes the next ports too, so they must be below those that the kernel hands out.
        "--dist-init-addr=127.0.0.1:23450",
        # Its Llama cannot run in this way.
        f"--model-path={FIXTURES / 'qwen3'}",
        "--load-format=dummy",
    ],
    "apart": ["--dp-size=2"],
}


@pytest.fixture(scope="module", params=FLAGS)
def layout(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture(scope="module")
def watcher(layout: str) -> Iterator[FakeWatcher]:
    fake = FakeWatcher()
    yield fake
    fake.stop()


@pytest.fixture(scope="module")
def sglang(layout: str, watcher: FakeWatcher, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sglang]:
    log = tmp_path_factory.mktemp("sglang") / "log"
    with serving(log, f"127.0.0.1:{watcher.port}", FLAGS[layout], env={"CPU_ENGINE_SAMPLED": "1"}) as started:
        yield started


def received(watcher: FakeWatcher, replica: int, kind: str) -> list[Any]:
    connections = [messages for messages in watcher.connections if messages[0]["hello"]["replica"] == replica]
    return [message[kind] for messages in connections for message in messages if kind in message]


def test_each_replica_is_an_engine_of_the_same_run(sglang: Sglang, watcher: FakeWatcher) -> None:
    hellos = watcher.received("hello")
    roles = sorted((hello["replica"], hello["role"], hello.get("rank"), hello.get("ranks")) for hello in hellos)
    each = [("frontend", None, None), ("loop", None, 1), ("rank", 0, 1)]
    assert roles == [(replica, *role) for replica in (0, 1) for role in each]
    assert len({hello["run"] for hello in hellos}) == 1
    assert not any("engine" in hello for hello in hellos)

    hello = watcher.received("hello", "loop")[0]
    assert (hello["software"], hello["software_version"]) == ("sglang", version("sglang"))
    expected = {
        "max-running-requests": "4",
        "max-total-tokens": "300",
        "context-length": "256",
        "tokenizer-worker-num": "1",
        "disable-overlap-schedule": "false",
        "OMP_NUM_THREADS": "1",
    }
    assert expected.items() <= hello["settings"].items()
    assert {"chunked-prefill-size", "mem-fraction-static", "tp-size"} <= hello["settings"].keys()


@pytest.mark.parametrize(("replica", "stream"), [(0, False), (1, True)])
def test_a_request_is_whole_on_its_own_replica(
    sglang: Sglang, watcher: FakeWatcher, replica: int, stream: bool
) -> None:
    key = f"routed-{replica}"
    body = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True, "stream": stream, "service_tier": "chat"}
    headers = {"X-Request-Id": "mine", "traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    sglang.send("/v1/completions", body | {"rid": key, "routed_dp_rank": replica}, headers)
    wait_until(lambda: any(end["request"] == key for end in received(watcher, replica, "ended")))
    watcher.wait_for_batches(18)

    (arrived,) = [arrival for arrival in received(watcher, replica, "arrived") if arrival["request"] == key]
    assert (arrived["id"], arrived["tier"], arrived["prompt_tokens"]) == ("mine", "chat", 3)
    assert arrived["traceparent"] == headers["traceparent"]
    tokens = [message["at"] for message in received(watcher, replica, "tokens") if key in message["requests"]]
    assert len(tokens) == 4 and arrived["at"] < arrived["submitted"] < min(tokens)
    for kind in ("arrived", "admitted", "tokens", "ended", "step"):
        assert key not in str(received(watcher, 1 - replica, kind))


def test_only_replicas_that_wait_for_each_other_share_rounds(sglang: Sglang, watcher: FakeWatcher, layout: str) -> None:
    sglang.complete([5, 6, 7], 4, routed_dp_rank=0)
    watcher.wait_for_batches(18)
    busy, idle = (received(watcher, replica, "spans")[-1] for replica in (0, 1))
    if layout == "apart":
        assert "lockstep" not in busy
    else:
        assert busy["lockstep"]["round"] == idle["lockstep"]["round"]
        assert (busy["lockstep"]["tokens"], idle["lockstep"]["tokens"]) == (1, 0)
        assert "step" in busy and "step" not in idle
        assert idle["lockstep"]["ns"] > 0
    assert "stepwatch:" not in sglang.log.read_text()


def test_the_marks_for_a_gpu_time_a_sample_of_the_layers(sglang: Sglang, watcher: FakeWatcher, layout: str) -> None:
    report = received(watcher, 0, "spans")[-1]
    # In lockstep no collective comes before the first layer, so its start is not known.
    sampled = {"apart": [3, 30], "lockstep": [2, 3]}[layout]
    assert report["sampled"] == {"full_attn": sampled, "mlp": sampled}
    assert {"forward", "full_attn", "mlp", "lm_head", "sample"} <= {name for name, _ in report["spans"]}


def test_every_process_says_goodbye_after_a_sigterm(sglang: Sglang, watcher: FakeWatcher) -> None:
    sglang.process.terminate()
    sglang.process.wait(120)
    watcher.wait_for("bye", len(watcher.connections))
    assert [len(received(watcher, replica, "stopping")) for replica in (0, 1)] == [1, 1]
