"""What the plugin sends from vLLM with one rank, in the scheduler's process as on a GPU, and in one of its own.

One server of each kind serves all of these, and the last test kills it.
"""

import json
import os
import random
import signal
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

import pytest
from fake_watcher import FakeWatcher, wait_until
from watcher import direct

from server import SLOW_CONNECTOR, Process, Vllm, serving, tiny_model

ROLES = {"engine": "loop", "worker": "rank"}


@pytest.fixture(scope="module", params=["uni", "mp"])
def executor(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture(scope="module")
def watcher(executor: str) -> Iterator[FakeWatcher]:
    fake = FakeWatcher()
    yield fake
    fake.stop()


@pytest.fixture(scope="module")
def vllm(executor: str, watcher: FakeWatcher, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Vllm]:
    flags = ["--enforce-eager", "--async-scheduling", "--distributed-executor-backend", executor, *SLOW_CONNECTOR]
    # Dynamo still traces, and only the generating of code is skipped.
    env = {"CPU_PLATFORM_COMPILE_BACKEND": "eager"}
    log = tmp_path_factory.mktemp("vllm") / "log"
    with serving(log, f"127.0.0.1:{watcher.port}", flags, env, ranks=1, model=tiny_model(log.parent)) as started:
        started.complete([5, 6, 7], 8)
        yield started


def prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(1, 490), k=length)


def about(watcher: FakeWatcher, kind: str, request_id: str, count: int = 1) -> list[Any]:
    def messages() -> list[Any]:
        return [message for message in watcher.received(kind) if f"-{request_id}-" in message["request"]]

    wait_until(lambda: len(messages()) >= count)
    return messages()


def admission(vllm: Vllm, watcher: FakeWatcher, request_id: str, tokens: list[int], **options: Any) -> Any:
    vllm.complete(tokens, 1, request_id, **options)
    return about(watcher, "admitted", request_id)[0]


def stalled_seconds(watcher: FakeWatcher, role: str, kind: str, since: int) -> float:
    return sum(stall["ns"] for stall in watcher.stalls(kind, role) if stall["at"] >= since) / 1e9


def test_a_request_arrives_with_its_trace_context(vllm: Vllm, watcher: FakeWatcher) -> None:
    parent = f"00-{'1' * 32}-{'2' * 16}-01"
    headers = {"Content-Type": "application/json", "X-Request-Id": "traced", "traceparent": parent}
    body = json.dumps({"prompt": [5, 6, 7], "max_tokens": 1}).encode()
    direct.open(urllib.request.Request(f"{vllm.url}/v1/completions", body, headers)).close()
    assert about(watcher, "arrived", "traced")[0]["traceparent"] == parent


def test_the_loop_says_what_it_is_and_no_hook_is_missing(vllm: Vllm, watcher: FakeWatcher) -> None:
    (hello,) = watcher.received("hello", "loop")
    assert (hello["software"], hello["software_version"], hello["ranks"]) == ("vllm", version("vllm"), 1)
    expected = {
        "max-num-seqs": "4",
        "max-num-batched-tokens": "1024",
        "max-model-len": "1024",
        "tensor-parallel-size": "1",
        "api-server-count": "1",
        "enable-prefix-caching": "true",
        "long-prefill-token-threshold": "0",
        "num-gpu-blocks-override": "34",
        "kv-cache-memory-bytes": "100000000",
        "dtype": "float32",
        "enforce-eager": "true",
        "async-scheduling": "true",
        "kv-cache-dtype": "auto",
        "OMP_NUM_THREADS": "1",
    }
    assert expected.items() <= hello["settings"].items()
    assert 0 < float(hello["settings"]["gpu-memory-utilization"]) <= 1
    assert not {"quantization", "speculative-config.method"} & hello["settings"].keys()
    assert "stepwatch:" not in vllm.log.read_text()


def test_a_request_waits_for_its_first_grammar(vllm: Vllm, watcher: FakeWatcher) -> None:
    fields = {f"field{number}": {"type": "string", "maxLength": 20 + number} for number in range(100)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    vllm.complete([5, 6, 7], 4, "grammar", structured_outputs={"json": json.dumps(schema)})
    (arrived,) = about(watcher, "arrived", "grammar")
    (admitted,) = about(watcher, "admitted", "grammar")
    blocked, unblocked = about(watcher, "blocked", "grammar", 2)
    assert blocked["part"] == "grammar" and "part" not in unblocked
    assert arrived["at"] < blocked["at"] < unblocked["at"]
    assert unblocked["at"] - blocked["at"] > (admitted["at"] - arrived["submitted"]) / 2


@pytest.mark.parametrize("process", ["engine", "worker"])
def test_slow_masks_are_a_stall(vllm: Vllm, watcher: FakeWatcher, process: Process) -> None:
    # This model has too few tokens for its masks to take a millisecond.
    vllm.arm_fault(process, "sleep", 0.2, "masks")
    started = time.monotonic_ns()
    vllm.complete([5, 6, 7], 2, structured_outputs={"regex": "[a-z]{50}"})
    wait_until(lambda: stalled_seconds(watcher, ROLES[process], "grammar", started) >= 0.2)


def test_a_changed_prefix_is_told_from_an_evicted_one_and_from_a_hit(vllm: Vllm, watcher: FakeWatcher) -> None:
    first = prompt(1, 400)
    assert "cache" not in admission(vllm, watcher, "new", first)
    hit = admission(vllm, watcher, "hit", first)
    assert hit["cached_tokens"] == 384 and "cache" not in hit

    changed = admission(vllm, watcher, "changed", [*first[:40], 491, 492, *first[40:]])
    assert (changed["cached_tokens"], changed["cache"]["reason"]) == (32, "changed")
    # One byte of hash in 256 is the same by chance.
    assert changed["cache"]["at_token"] in (40, 41, 42)
    assert changed["cache"]["lost_tokens"] > 300

    assert "cache" not in admission(vllm, watcher, "salted", first, cache_salt="another tenant")
    for seed in (2, 3):
        assert "cache" not in admission(vllm, watcher, f"filler{seed}", prompt(seed, 1000))
    evicted = admission(vllm, watcher, "evicted", first)
    assert evicted["cache"] == {"reason": "evicted", "at_token": 0, "lost_tokens": 384}


def test_a_compile_for_the_first_logprobs_is_a_stall(vllm: Vllm, watcher: FakeWatcher, executor: str) -> None:
    started = time.monotonic_ns()
    vllm.complete([5, 6, 7], 1, "compiling", logprobs=2)
    seconds = (time.monotonic_ns() - started) / 1e9
    wait_until(lambda: stalled_seconds(watcher, "rank", "compile", started) > seconds / 4)
    if executor == "uni":
        wait_until(lambda: stalled_seconds(watcher, "loop", "compile", started) > seconds / 4)
    else:
        assert not stalled_seconds(watcher, "loop", "compile", started)


def test_a_request_that_skips_the_cache_has_not_missed_it(vllm: Vllm, watcher: FakeWatcher) -> None:
    admission(vllm, watcher, "read", prompt(4, 200))
    scored = admission(vllm, watcher, "scored", prompt(4, 200), prompt_logprobs=1)
    assert scored["cached_tokens"] == 0 and "cache" not in scored


@pytest.mark.parametrize("process", ["engine", "worker"])
def test_a_collection_is_a_stall(vllm: Vllm, watcher: FakeWatcher, executor: str, process: Process) -> None:
    vllm.arm_fault(process, "gc", 0.5)
    started = time.monotonic_ns()
    vllm.complete([5, 6, 7], 2)
    for role in ROLES.values() if executor == "uni" else [ROLES[process]]:
        wait_until(lambda role=role: stalled_seconds(watcher, role, "gc", started) > 0.45)
    assert not stalled_seconds(watcher, "loop", "paused", started)


@pytest.mark.parametrize("process", ["engine", "worker"])
def test_a_sleep_in_a_step_shows_in_the_stack(vllm: Vllm, watcher: FakeWatcher, process: Process) -> None:
    vllm.arm_fault(process, "sleep", 1)
    started = time.monotonic_ns()
    vllm.complete([5, 6, 7], 2)
    stacks = [stack["frames"] for stack in watcher.received("stack", ROLES[process]) if stack["at"] > started]
    frames = next(frames for frames in stacks if frames[0].endswith(" sleep"))
    assert "faults.py:" in frames[0]
    assert any(frame.startswith("vllm/v1/") for frame in frames)
    assert not any("hooks.py" in frame for frame in frames)


def test_a_request_waits_for_remote_kv_which_is_not_cached(vllm: Vllm, watcher: FakeWatcher) -> None:
    tokens = prompt(5, 200)
    admission(vllm, watcher, "local", tokens[:70])
    admitted = admission(vllm, watcher, "remote", tokens, kv_transfer_params={"tokens": 192, "seconds": 1})
    blocked, unblocked = about(watcher, "blocked", "remote", 2)
    assert blocked["part"] == "kv_transfer" and "part" not in unblocked
    assert blocked["at"] + 1e9 <= unblocked["at"] <= admitted["at"]
    assert admitted["cached_tokens"] == 64 and "cache" not in admitted


def test_a_stopped_api_server_reports_its_pause_and_its_event_loop(vllm: Vllm, watcher: FakeWatcher) -> None:
    started = time.monotonic_ns()
    os.kill(vllm.pid("frontend"), signal.SIGSTOP)
    time.sleep(1)
    os.kill(vllm.pid("frontend"), signal.SIGCONT)
    for kind in ("paused", "event_loop"):
        wait_until(lambda kind=kind: stalled_seconds(watcher, "frontend", kind, started - 10**8) > 0.8)
    assert "stepwatch:" not in vllm.log.read_text()


def test_a_request_whose_engine_died_ends_as_an_error(vllm: Vllm, watcher: FakeWatcher) -> None:
    vllm.arm_fault("worker", "sleep", 60)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(vllm.complete, [5, 6, 7], 8, "doomed")
        about(watcher, "admitted", "doomed")
        os.kill(vllm.pid("engine"), signal.SIGKILL)
        assert answer.exception() is not None
    assert about(watcher, "ended", "doomed")[0]["outcome"] == "error"
