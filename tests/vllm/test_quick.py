"""One start of vLLM as it runs on one GPU: compiled, with overlapping steps, in the scheduler's process.

CI runs this, so no assertion here depends on how fast the machine is.
"""

import json
import os
import subprocess
from pathlib import Path

from watcher import eventually, watching

from server import FIXTURES, TRACED, serving, tiny_model


def test_one_compiled_rank_is_sampled_and_a_stop_is_no_death(tmp_path: Path) -> None:
    # The model is traced on its first prompt, and a prompt of one token would fix that size.
    case = json.loads((FIXTURES / "llama/reference.json").read_text())["cases"][1]
    tokens = len(case["output_ids"])
    record = str(tmp_path / "record")
    log = tmp_path / "vllm.log"
    with watching(tmp_path / "watcher.log", [f"--record={record}", "--step-timeout=600s"]) as watcher:
        with serving(log, watcher.address, ["--async-scheduling"], TRACED, ranks=1, model=tiny_model(tmp_path)) as vllm:
            watcher.wait_for_health(200)
            answer = vllm.complete(case["prompt_ids"], tokens, "first")
            request = watcher.ended_request("first")
            with vllm.delayed_mlp(rank=0, seconds=0.3):
                vllm.complete([5, 6, 7], 3)
            steps = watcher.steps(at_least=tokens + 3)
        eventually(lambda: watcher.get("/health")[0] != 200)
        watcher.process.terminate()
        watcher.process.wait()

    assert "left out" not in log.read_text()
    assert answer["choices"][0]["token_ids"] == case["output_ids"]
    assert (request["outcome"], request["output_tokens"]) == ("length", tokens)
    assert [step["kind"] for step in steps[-3:]] == ["prefill", "decode", "decode"]
    for step in steps:
        assert [(step["sampled"][phase]["layers"], step["sampled"][phase]["of"]) for phase in ("full_attn", "mlp")] == [
            (3, 4)
        ] * 2
        assert step["sample_ns"] > 0
    # One of the three timed layers has the delay.
    assert all(step["sampled"]["mlp"]["mean_ns"] >= 0.1e9 for step in steps[-3:])
    digest = json.loads(subprocess.check_output([os.environ["STEPWATCH_BIN"], "why", "--json", "--record", record]))
    assert {event["kind"] for event in digest["events"]} - {"stall"} == {"start", "ready", "stop"}, digest["events"]
