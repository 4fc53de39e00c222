"""Two data-parallel replicas: of a dense model behind two API servers, and of a mixture in lockstep."""

import json
import time
from pathlib import Path
from typing import Any

from fake_watcher import FakeWatcher, wait_until
from watcher import eventually, watching

from server import FIXTURES, FORKED, serving, tiny_model

FLAGS = ["--enforce-eager", "--async-scheduling", "--data-parallel-size", "2"]
ENV = FORKED | {"TORCH_COMPILE_DISABLE": "1"}


def sent(watcher: FakeWatcher, replica: int, kind: str) -> list[Any]:
    connections = [messages for messages in watcher.connections if messages[0]["hello"].get("replica") == replica]
    return [message[kind] for messages in connections for message in messages if kind in message]


def test_each_replica_is_an_engine_with_its_own_steps_and_requests(watcher: FakeWatcher, tmp_path: Path) -> None:
    flags = [*FLAGS, "--api-server-count", "2"]
    log = tmp_path / "log"
    with serving(log, f"127.0.0.1:{watcher.port}", flags, ENV, ranks=1, model=tiny_model(tmp_path)) as vllm:
        wait_until(lambda: len(watcher.received("hello", "frontend")) == 4)
        vllm.complete([5, 6, 7], 3, "first", replica=0)
        vllm.complete([5, 6, 7], 5, "second", replica=1)
        for number in range(4):
            vllm.complete([5, 6, 7], 2, f"balanced{number}")
        wait_until(lambda: len(watcher.received("ended")) == 6 and len(watcher.received("admitted")) == 6)
        watcher.wait_for("spans", 16)
        watcher.wait_for("step", 16)

    hellos = watcher.received("hello")
    assert len({hello["run"] for hello in hellos}) == 1 and not any("engine" in hello for hello in hellos)
    for replica, request_id in enumerate(["first", "second"]):
        roles = sorted(hello["role"] for hello in sent(watcher, replica, "hello"))
        # The third frontend is the servers' parent, which connects to say that the engine is stopping.
        assert roles == ["frontend"] * 3 + ["loop", "rank"]
        keys = {kind: {each["request"] for each in sent(watcher, replica, kind)} for kind in ("arrived", "admitted")}
        assert keys["arrived"] == keys["admitted"]
        assert request_id in [arrival["id"] for arrival in sent(watcher, replica, "arrived")]
        tokens = [key for delivery in sent(watcher, replica, "tokens") for key in delivery["requests"]]
        assert set(tokens) == keys["arrived"]
        assert len(tokens) == len(sent(watcher, replica, "step")) == len(sent(watcher, replica, "spans"))
    assert sent(watcher, 0, "stopping") and sent(watcher, 1, "stopping")
    assert not any("lockstep" in report for report in watcher.received("spans"))
    assert "left out" not in log.read_text()


def test_a_replica_waits_for_an_idle_one_that_is_slow(watcher: FakeWatcher, tmp_path: Path) -> None:
    case = json.loads((FIXTURES / "qwen3_moe/reference.json").read_text())["cases"][0]
    flags = [*FLAGS, "--api-server-count", "1", "--enable-expert-parallel"]
    flags += ["--compilation-config", '{"custom_ops": ["none"]}']
    log = tmp_path / "log"
    model = tiny_model(tmp_path, "qwen3_moe")
    address = f"127.0.0.1:{watcher.port}"
    with serving(log, address, flags, ENV, ranks=1, model=model) as vllm:
        answer = vllm.complete(case["prompt_ids"], len(case["output_ids"]), replica=0)
        assert answer["choices"][0]["token_ids"] == case["output_ids"]
        with vllm.delayed_mlp(rank=1, seconds=0.5):
            vllm.complete([5, 6, 7], 4, replica=0)
        wait_until(lambda: len(sent(watcher, 0, "step")) == len(case["output_ids"]) + 4)
        watcher.wait_for_batches(30)

        watcher.stop()
        with watching(tmp_path / "watcher", ["--slo", "itl<1s@99%"], listen=address) as real:
            real.wait_for_health(200)
            eventually(lambda: real.json("/debug/engines"), lambda engines: len(engines) == 2)
            # Every process tries to connect once a second.
            time.sleep(2)
            vllm.complete([5, 6, 7], 100, replica=0)
            with vllm.delayed_mlp(rank=1, seconds=1.5):
                vllm.complete([5, 6, 7], 4, "held", replica=0)
            record = real.ended_request("held")

    assert (record["cause"], record["process"]) == ("lockstep", "replica 1")
    busy = [report for report in sent(watcher, 0, "spans") if "step" in report][-4:]
    idle = {report["lockstep"]["round"]: report for report in sent(watcher, 1, "spans")}
    assert [report["lockstep"]["tokens"] for report in busy] == [3, 1, 1, 1]
    for report in busy:
        dummy = idle[report["lockstep"]["round"]]
        assert "step" not in dummy and dummy["lockstep"]["tokens"] == 0
        assert sum(ns for name, ns in dummy["spans"] if name == "mlp") > 0.5e9
        assert report["lockstep"]["ns"] == sum(ns for name, ns in report["spans"] if name == "nccl")
        assert report["lockstep"]["ns"] > dummy["lockstep"]["ns"]
    assert "left out" not in log.read_text()
