"""The README's one command, on one rank, with the loop that does not overlap and with chunks mixed into its steps."""

import json
import os
import subprocess
import urllib.error
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sglang_server import Sglang, serving
from test_eager import CASES
from watcher import Watcher, free_port


@pytest.fixture(scope="module")
def port() -> int:
    return free_port()


@pytest.fixture(scope="module")
def sglang(port: int, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sglang]:
    folder = tmp_path_factory.mktemp("sglang")
    launcher = [os.environ["STEPWATCH_BIN"], "watch", f"--port={port}", "--listen=127.0.0.1:0"]
    launcher += [f"--record={folder / 'record'}", "--slo=ttft<2s@99%", "--step-timeout=600s", "--"]
    flags = [
        "--disable-overlap-schedule",
        "--enable-mixed-chunk",
        "--chunked-prefill-size=64",
        "--max-queued-requests=2",
    ]
    with serving(folder / "log", "", flags, launcher) as started:
        yield started


@pytest.fixture(scope="module")
def watcher(port: int, sglang: Sglang) -> Watcher:
    return Watcher(f"http://127.0.0.1:{port}", "", sglang.process, None)


def test_the_answer_is_that_of_transformers_and_its_steps_have_phases(sglang: Sglang, watcher: Watcher) -> None:
    case = CASES[0]
    answer = sglang.complete(case["prompt_ids"], len(case["output_ids"]), "answer")
    assert answer["choices"][0]["token_ids"] == case["output_ids"]
    assert watcher.ended_request("answer")["output_tokens"] == len(case["output_ids"])
    step = watcher.steps()[-1]
    path = step["critical_path"]
    assert path["full_attn"] + path["mlp"] + path["lm_head"] > step["wall_ns"] / 2


def test_a_prompts_chunks_are_mixed_with_a_stream(sglang: Sglang, watcher: Watcher) -> None:
    with sglang.stream(16, "beside") as stream:
        sglang.complete(range(2000, 2150), 1, "chunked")
        stream.read()
    assert watcher.ended_request("beside")["parts"]["beside_prefill"] > 0
    record = watcher.ended_request("chunked")
    assert (record["prompt_tokens"], record["cached_tokens"], record["output_tokens"]) == (150, 0, 1)
    assert sum(step["tokens"] - 1 for step in watcher.steps() if step["kind"] == "mixed") == 150


def test_a_collection_is_named(sglang: Sglang, watcher: Watcher) -> None:
    sglang.complete([5, 6, 7], 2, "collected", rid="gc:0:2")
    assert watcher.ended_request("collected")["cause"] == "gc"


def test_counts_equal_sglangs_own_and_latencies_agree(sglang: Sglang, watcher: Watcher) -> None:
    assert watcher.metric("generated_tokens_total") == sglang.metric("generation_tokens_total")
    assert watcher.metric("prompt_tokens_total") == sglang.metric("prompt_tokens_total")
    assert watcher.metric("requests_total") == sglang.metric("num_requests_total")
    for ours, theirs in [("time_to_first_token", "time_to_first_token"), ("request", "e2e_request_latency")]:
        ratio = watcher.metric(f"{ours}_seconds_sum") / sglang.metric(f"{theirs}_seconds_sum")
        print(f"{ours}: {ratio:.4f} of SGLang's")
        assert ratio == pytest.approx(1, abs=0.05)


def test_a_full_queue_rejects_and_is_named_with_sglangs_flag(sglang: Sglang, watcher: Watcher) -> None:
    def status(request_id: str) -> int:
        with suppress(urllib.error.HTTPError):
            sglang.complete([5, 6, 7], 6, request_id)
            return 200
        return 503

    ids = [f"crowd-{index}" for index in range(8)]
    with ThreadPoolExecutor(len(ids)) as pool:
        statuses = list(pool.map(status, ids))
    records = [watcher.ended_request(request_id) for request_id in ids]
    assert [record["outcome"] for record in records] == [{200: "length", 503: "rejected"}[each] for each in statuses]
    assert Counter(statuses)[503] > 0
    assert "--max-queued-requests (now 2)" in records[statuses.index(503)]["remedies"][0]


def test_a_sigterm_to_the_watcher_is_recorded_as_a_stop(sglang: Sglang) -> None:
    sglang.process.terminate()
    sglang.process.wait(120)
    why = [os.environ["STEPWATCH_BIN"], "why", "--json", "--record", str(sglang.log.parent / "record")]
    events = json.loads(subprocess.check_output(why))["events"]
    assert {event["kind"] for event in events} - {"stall"} == {"start", "ready", "stop"}, events
    assert "stepwatch:" not in sglang.log.read_text()
