"""One server with two ranks and the overlap loop, for all of these. They run in this order, and the last crashes it."""

import random
import time
import urllib.error
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pytest
from sglang_server import Sglang, serving
from test_eager import CASES, check_phases_and_path, together
from watcher import Watcher, eventually, watching

# SGLang lets nobody pause it unless it has a key for that.
ADMIN_KEY = "test"
AS_ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


@pytest.fixture(scope="module")
def watcher(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Watcher]:
    flags = ["--slo=itl<1s@99%", "--slo=ttft<2s@99%", "--slo=chat:ttft<9s@99%", "--step-timeout=60s"]
    with watching(tmp_path_factory.mktemp("watcher") / "log", flags) as started:
        yield started


@pytest.fixture(scope="module")
def sglang(watcher: Watcher, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sglang]:
    # It then admits requests whose answers may not fit, and has to retract one.
    flags = ["--tp-size=2", "--schedule-conservativeness=0.01", f"--admin-api-key={ADMIN_KEY}"]
    with serving(tmp_path_factory.mktemp("sglang") / "log", watcher.address, flags) as started:
        yield started


def prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(100, 40_000), k=length)


def test_an_idle_engine_is_ready_and_no_hook_is_missing(sglang: Sglang, watcher: Watcher) -> None:
    watcher.wait_for_health(200)
    assert watcher.metric("build_info", model="smol") == 1
    assert "stepwatch:" not in sglang.log.read_text()


def test_answers_are_those_of_transformers_and_a_healthy_pair_is_not_accused(sglang: Sglang, watcher: Watcher) -> None:
    for case in CASES[:2]:
        answer = sglang.complete(case["prompt_ids"], len(case["output_ids"]), case["name"])
        assert answer["choices"][0]["token_ids"] == case["output_ids"]
        assert watcher.ended_request(case["name"])["factor"] != "slow_rank"
    assert min(watcher.metric("rank_speed_ratio", rank=rank) for rank in (0, 1)) > 0.75


def test_each_step_has_both_ranks_phases_and_its_path_adds_up(sglang: Sglang, watcher: Watcher) -> None:
    sglang.complete([15, 6, 7], 8, "phases")
    watcher.ended_request("phases")
    check_phases_and_path(watcher)


def test_a_request_is_found_by_its_header_its_rid_and_the_id_in_its_reply(sglang: Sglang, watcher: Watcher) -> None:
    reply = sglang.post("/v1/chat/completions", {"messages": CASES[0]["messages"], "max_tokens": 20}, "my-chat-7")
    record = watcher.ended_request("my-chat-7")
    assert record["id"] == watcher.ended_request(reply["id"])["id"] == "my-chat-7"
    assert record["outcome"] == "stop"
    assert record["prompt_tokens"] == reply["usage"]["prompt_tokens"]
    assert record["output_tokens"] == reply["usage"]["completion_tokens"]
    assert record["cached_tokens"] == record["prompt_tokens"] - 1
    assert sum(record["parts"].values()) == record["e2e_ns"]
    assert record["parts"]["decode"] > record["parts"]["delivery"]

    sglang.send("/generate", {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 1}, "rid": "native"}, {})
    assert watcher.ended_request("native")["output_tokens"] == 1


def test_a_stream_has_its_tier(sglang: Sglang, watcher: Watcher) -> None:
    body = {"prompt": [5, 6, 7], "max_tokens": 2, "stream": True, "service_tier": "chat"}
    sglang.send("/v1/completions", body, {"X-Request-Id": "tiered"})
    assert watcher.ended_request("tiered")["tier"] == "chat"


def test_a_long_prompt_is_the_cause_of_another_streams_stall(sglang: Sglang, watcher: Watcher) -> None:
    with sglang.stream(12, "stalled") as stream:
        sglang.complete(prompt(0, 240), 1)
        stream.read()
    record = watcher.ended_request("stalled")
    assert record["factor"] == "other_prompts"
    assert record["parts"]["beside_prefill"] > record["max_itl_ns"] / 2


def test_a_full_batch_is_named_with_sglangs_flag(sglang: Sglang, watcher: Watcher) -> None:
    last = max(together(sglang, watcher, "batch", 5, 4, 20), key=lambda record: record["ttft_ns"])
    assert last["parts"]["queued_batch"] > last["ttft_ns"] / 2
    assert last["factor"] == "batch_full"
    assert "--max-running-requests (now 4)" in last["remedies"][0]


def test_a_retraction_is_a_preemption(sglang: Sglang, watcher: Watcher) -> None:
    # Both prompts fit, and the two answers do not. SGLang would foresee that if they ignored the stop token.
    body = {"prompt": prompt(4, 130), "max_tokens": 36, "min_tokens": 36, "stream": True}
    with sglang.open("/v1/completions", body, "earlier") as stream:
        stream.readline()
        sglang.complete(prompt(5, 130), 24, "later", ignore_eos=False, min_tokens=24)
        stream.read()
    records = [watcher.ended_request(name) for name in ("earlier", "later")]
    assert watcher.metric("preemptions_total") == sglang.metric("num_retracted_requests_total", tp_rank=0) > 0
    retracted = max(records, key=lambda record: record["parts"]["preempted"])
    assert retracted["parts"]["preempted"] > retracted["max_itl_ns"] / 2


def test_a_full_cache_is_named_with_sglangs_flag(sglang: Sglang, watcher: Watcher) -> None:
    last = max(together(sglang, watcher, "memory", 2, 150, 24), key=lambda record: record["ttft_ns"])
    assert last["parts"]["queued_memory"] > last["parts"]["queued"]
    assert last["factor"] == "kv_full"
    assert "--max-total-tokens (now 300)" in last["remedies"][0]


def test_a_changed_prefix_is_told_from_an_evicted_one_and_from_a_hit(sglang: Sglang, watcher: Watcher) -> None:
    def cache(name: str, tokens: list[int], **options: Any) -> Any:
        sglang.complete(tokens, 1, name, **options)
        return watcher.ended_request(name)["cache"]

    first = prompt(1, 120)
    assert cache("new", first) is None
    assert cache("hit", first) is None
    changed = cache("changed", [*first[:20], 91, 92, *first[20:]])
    # One byte of hash in 256 is the same by chance.
    assert changed["reason"] == "changed" and changed["at_token"] in (20, 21, 22)
    assert cache("salted", first, cache_salt="another tenant") is None
    sglang.send("/flush_cache", {}, AS_ADMIN)
    assert cache("evicted", first) == {"reason": "evicted", "at_token": 0, "lost_tokens": 119}


def test_a_request_waits_for_its_grammar(sglang: Sglang, watcher: Watcher) -> None:
    fields = {f"field{number}": {"type": "string", "maxLength": 20 + number} for number in range(10)}
    schema = {"name": "fields", "schema": {"type": "object", "properties": fields, "required": list(fields)}}
    sglang.complete([5, 6, 7], 2, "grammar", response_format={"type": "json_schema", "json_schema": schema})
    parts = watcher.ended_request("grammar")["parts"]
    assert parts["grammar"] > parts["queued"]


def test_a_delayed_rank_is_named_with_its_phase(sglang: Sglang, watcher: Watcher) -> None:
    sglang.complete([5, 6, 7], 6, "delayed", rid="mlp:1:1.2")
    record = watcher.ended_request("delayed")
    assert (record["cause"], record["rank"], record["phase"]) == ("slow_rank", 1, "mlp")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_collection_is_named_with_its_process(sglang: Sglang, watcher: Watcher, rank: int) -> None:
    sglang.complete([5, 6, 7], 2, f"collected-{rank}", rid=f"gc:{rank}:2")
    record = watcher.ended_request(f"collected-{rank}")
    assert record["cause"] == "gc"
    assert record["process"] in (["scheduler", "rank 0"] if rank == 0 else ["rank 1"])


def test_counts_equal_sglangs_own_and_latencies_agree(sglang: Sglang, watcher: Watcher) -> None:
    def ratio(ours: str, theirs: str, since: tuple[float, float] = (0, 0)) -> float:
        return (watcher.metric(ours) - since[0]) / (sglang.metric(theirs) - since[1])

    # Only for a stream does SGLang time each token.
    gaps = "inter_token_latency_seconds"
    before = {end: (watcher.metric(gaps + end), sglang.metric(gaps + end)) for end in ("_count", "_sum")}
    with sglang.stream(20, "counted") as stream:
        stream.read()
    watcher.ended_request("counted")

    assert watcher.metric("generated_tokens_total") == sglang.metric("generation_tokens_total")
    assert watcher.metric("prompt_tokens_total") == sglang.metric("prompt_tokens_total")
    assert watcher.metric("cached_prompt_tokens_total") == sglang.metric("cached_tokens_total")
    assert watcher.metric("requests_total") == sglang.metric("num_requests_total")
    latencies = {
        "time_to_first_token_seconds": "time_to_first_token_seconds",
        "request_seconds": "e2e_request_latency_seconds",
        gaps: gaps,
    }
    for ours, theirs in latencies.items():
        since = before if ours == gaps else {}
        assert ratio(f"{ours}_count", f"{theirs}_count", since.get("_count", (0, 0))) == 1
        sums = ratio(f"{ours}_sum", f"{theirs}_sum", since.get("_sum", (0, 0)))
        print(f"{ours}: {sums:.4f} of SGLang's")
        assert sums == pytest.approx(1, abs=0.05)
    assert watcher.metric("timing_dropped_total") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_several_choices_are_one_request_whose_shared_prefill_is_its_own(
    sglang: Sglang, watcher: Watcher, stream: bool
) -> None:
    body = {"prompt": prompt(2 + stream, 150), "max_tokens": 3, "n": 2, "ignore_eos": True, "stream": stream}
    sglang.send("/v1/completions", body, {"X-Request-Id": f"choices-{stream}"})
    record = watcher.ended_request(f"choices-{stream}")
    assert (record["outcome"], record["prompt_tokens"], record["output_tokens"]) == ("length", 150, 6)
    assert record["parts"]["prefill"] > record["ttft_ns"] / 2


def test_a_pause_of_generation_is_in_no_step(sglang: Sglang, watcher: Watcher) -> None:
    with sglang.stream(12, "paused") as stream:
        sglang.send("/pause_generation", {"mode": "in_place"}, AS_ADMIN)
        time.sleep(3)
        sglang.send("/continue_generation", {}, AS_ADMIN)
        stream.read()
    record = watcher.ended_request("paused")
    assert sum(step["wall_ns"] for step in watcher.steps()[-11:]) < record["e2e_ns"] - 2e9


def test_a_prompt_that_is_too_long_is_invalid(sglang: Sglang, watcher: Watcher) -> None:
    with pytest.raises(urllib.error.HTTPError, match="400"):
        sglang.complete([5] * 600, 1, "too-long")
    assert watcher.ended_request("too-long")["outcome"] == "invalid"


def test_a_client_that_leaves_cancels_its_request_and_the_load_follows(sglang: Sglang, watcher: Watcher) -> None:
    with sglang.stream(240, "left"):
        eventually(lambda: watcher.metric("requests_running") == 1)
        assert watcher.metric("kv_cache_usage_ratio") > 0
    assert watcher.ended_request("left")["outcome"] == "cancelled"
    eventually(lambda: watcher.metric("requests_running") == 0)
    assert "stepwatch:" not in sglang.log.read_text()


def test_a_rank_that_raises_has_died(sglang: Sglang, watcher: Watcher) -> None:
    with ThreadPoolExecutor(1) as pool, suppress(OSError):
        answer = pool.submit(sglang.complete, [5, 6, 7], 2, "doomed", rid="crash:1:0")
        watcher.wait_for_health(503, "rank 1 has died")
        answer.result()
    assert watcher.ended_request("doomed")["outcome"] == "error"
