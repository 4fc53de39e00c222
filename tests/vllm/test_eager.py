"""One server, uncompiled and with steps that overlap, for all of these. They run in this order."""

import json
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from watcher import Watcher, eventually, watching

from server import Vllm, serving

REFERENCE = Path(__file__).parent.parent / "fixtures/smollm2-135m-instruct/reference.json"
CASES = json.loads(REFERENCE.read_text())["cases"]
LAYER_PHASES = ["embed", "full_attn", "mlp", "nccl", "lm_head"]


@pytest.fixture(scope="module")
def watcher(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Watcher]:
    with watching(tmp_path_factory.mktemp("watcher") / "log", ["--slo", "itl<1s@99%", "--step-timeout=60s"]) as started:
        yield started


@pytest.fixture(scope="module")
def vllm(watcher: Watcher, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Vllm]:
    flags = ["--enforce-eager", "--async-scheduling"]
    log = tmp_path_factory.mktemp("vllm") / "log"
    with serving(log, watcher.address, flags, {"TORCH_COMPILE_DISABLE": "1"}) as started:
        yield started


def together(vllm: Vllm, watcher: Watcher, name: str, count: int, prompt_len: int, tokens: int) -> list[Any]:
    """The records of requests that are sent at once, with prompts that share no prefix."""
    ids = [f"{name}-{index}" for index in range(count)]
    prompts = [[1000 + prompt_len + index] * prompt_len for index in range(count)]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(vllm.complete, prompts, [tokens] * count, ids))
    return [watcher.ended_request(request_id) for request_id in ids]


def test_an_idle_engine_is_ready_and_no_hook_is_missing(vllm: Vllm, watcher: Watcher) -> None:
    watcher.wait_for_health(200)
    assert watcher.metric("build_info", model="smol") == 1
    assert "stepwatch:" not in vllm.log.read_text()


def test_answers_are_those_of_transformers_and_a_healthy_pair_is_not_accused(vllm: Vllm, watcher: Watcher) -> None:
    for case in CASES[:2]:
        answer = vllm.complete(case["prompt_ids"], len(case["output_ids"]), case["name"])
        assert answer["choices"][0]["token_ids"] == case["output_ids"]
        assert watcher.ended_request(case["name"])["factor"] != "slow_rank"
    assert min(watcher.metric("rank_speed_ratio", rank=rank) for rank in (0, 1)) > 0.75
    print("median decode step, ns:", statistics.median(step["wall_ns"] for step in watcher.steps()))


def check_phases_and_path(watcher: Watcher) -> None:
    """The last request must have run alone, with 3 prompt tokens and 8 output tokens."""
    steps = watcher.steps()[-8:]
    assert [(step["kind"], step["tokens"]) for step in steps] == [("prefill", 3)] + [("decode", 1)] * 7
    for step in steps:
        assert [rank["rank"] for rank in step["ranks"]] == [0, 1]
        assert all(rank["profile"][f"{phase}_ns"] > 0 for rank in step["ranks"] for phase in LAYER_PHASES)
        assert step["logits_ns"] > 0 and step["sample_ns"] > 0
    path_ns = sum(sum(step["critical_path"].values()) for step in steps)
    assert path_ns == pytest.approx(sum(step["wall_ns"] for step in steps), rel=0.25)


def test_each_step_has_both_ranks_phases_and_its_path_adds_up(vllm: Vllm, watcher: Watcher) -> None:
    vllm.complete([5, 6, 7], 8, "phases")
    watcher.ended_request("phases")
    check_phases_and_path(watcher)


def test_a_request_is_found_by_its_header_and_by_the_id_in_its_reply(vllm: Vllm, watcher: Watcher) -> None:
    chat = {"messages": CASES[0]["messages"], "max_tokens": 20}
    reply = vllm.post("/v1/chat/completions", chat, "my-chat-7")
    record = watcher.ended_request("my-chat-7")
    assert record["id"] == watcher.ended_request(reply["id"])["id"] == "my-chat-7"
    assert record["outcome"] == "stop"
    assert record["prompt_tokens"] == reply["usage"]["prompt_tokens"]
    assert record["output_tokens"] == reply["usage"]["completion_tokens"]
    assert record["cached_tokens"] == 32
    assert sum(record["parts"].values()) == record["e2e_ns"]
    assert record["parts"]["decode"] > record["parts"]["delivery"]

    unnamed = vllm.complete([5, 6], 2)
    assert watcher.ended_request(unnamed["id"])["id"] == unnamed["id"]


def test_a_stop_string_is_a_stop(vllm: Vllm, watcher: Watcher) -> None:
    vllm.complete(CASES[0]["prompt_ids"], 20, "stopped", stop=["France"])
    assert watcher.ended_request("stopped")["outcome"] == "stop"


def test_a_long_prompt_is_the_cause_of_another_streams_stall(vllm: Vllm, watcher: Watcher) -> None:
    with vllm.stream(16, "stalled") as stream:
        vllm.complete(range(2000, 2900), 1)
        stream.read()
    assert watcher.ended_request("stalled")["cause"] == "other_prompts"


def test_a_full_batch_is_the_reason_for_queueing(vllm: Vllm, watcher: Watcher) -> None:
    records = together(vllm, watcher, "batch", 5, 4, 12)
    last = max(records, key=lambda record: record["ttft_ns"])
    assert last["parts"]["queued_batch"] > last["ttft_ns"] / 2


def test_a_full_cache_is_the_reason_for_queueing_and_preempts(vllm: Vllm, watcher: Watcher) -> None:
    # Both prompts fit, with one block to spare, and both answers need another.
    records = together(vllm, watcher, "preempted", 2, 508, 12)
    assert watcher.metric("preemptions_total") == vllm.metric("num_preemptions_total") > 0
    preempted = max(records, key=lambda record: record["parts"]["preempted"])
    assert preempted["parts"]["preempted"] > preempted["max_itl_ns"] / 2

    records = together(vllm, watcher, "memory", 2, 540, 4)
    assert any(record["parts"]["queued_memory"] for record in records)


def test_a_delayed_rank_is_named_with_its_phase(vllm: Vllm, watcher: Watcher) -> None:
    with vllm.delayed_mlp(rank=1, seconds=1.2):
        vllm.complete([5, 6, 7], 8, "delayed")
    record = watcher.ended_request("delayed")
    assert (record["cause"], record["rank"], record["phase"]) == ("slow_rank", 1, "mlp"), record


def test_counts_equal_vllms_own_and_latencies_agree(vllm: Vllm, watcher: Watcher) -> None:
    vllm.complete([5, 6, 7], 2, "counted")
    watcher.ended_request("counted")
    assert watcher.metric("generated_tokens_total") == vllm.metric("generation_tokens_total")
    assert watcher.metric("prompt_tokens_total") == vllm.metric("prompt_tokens_total")
    for outcome in ("stop", "length"):
        theirs = vllm.metric("request_success_total", finished_reason=outcome)
        assert watcher.metric("requests_total", outcome=outcome) == theirs
    latencies = {
        "time_to_first_token_seconds": "time_to_first_token_seconds",
        "inter_token_latency_seconds": "inter_token_latency_seconds",
        "request_seconds": "e2e_request_latency_seconds",
    }
    for ours, same in latencies.items():
        assert watcher.metric(f"{ours}_count") == vllm.metric(f"{same}_count")
        ratio = watcher.metric(f"{ours}_sum") / vllm.metric(f"{same}_sum")
        print(f"{ours}: {ratio:.4f} of vLLM's")
        assert ratio == pytest.approx(1, abs=0.05)
    assert watcher.metric("timing_dropped_total") == 0


def test_a_client_that_leaves_cancels_its_request_and_the_load_follows(vllm: Vllm, watcher: Watcher) -> None:
    with vllm.stream(500, "left"):
        eventually(lambda: watcher.metric("requests_running") == 1)
        assert watcher.metric("kv_cache_usage_ratio") > 0
    assert watcher.ended_request("left")["outcome"] == "cancelled"
    eventually(lambda: watcher.metric("requests_running") == 0)


def test_killing_the_watcher_disturbs_no_request(vllm: Vllm, watcher: Watcher, tmp_path: Path) -> None:
    case = CASES[0]
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(vllm.complete, case["prompt_ids"], len(case["output_ids"]))
        eventually(lambda: watcher.metric("requests_running") == 1)
        watcher.kill()
        assert answer.result()["choices"][0]["token_ids"] == case["output_ids"]
    with watching(tmp_path / "log", listen=watcher.address) as successor:
        successor.wait_for_health(200)
        vllm.complete([5, 6, 7], 3, "afterwards")
        assert successor.ended_request("afterwards")["output_tokens"] == 3
