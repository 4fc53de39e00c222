"""A compiled model on two ranks, as on GPUs: no Python runs in its layers, and a few of them are sampled."""

import json
from pathlib import Path

from test_eager import REFERENCE
from watcher import watching

from server import FORKED, TRACED, serving


def test_a_delayed_rank_is_named_with_its_phase_and_the_answer_is_unchanged(tmp_path: Path) -> None:
    case = json.loads(REFERENCE.read_text())["cases"][0]
    with (
        watching(tmp_path / "watcher.log", ["--slo", "itl<1s@99%", "--step-timeout=600s"]) as watcher,
        serving(tmp_path / "vllm.log", watcher.address, ["--no-async-scheduling"], TRACED | FORKED) as vllm,
    ):
        answer = vllm.complete(case["prompt_ids"], len(case["output_ids"]))
        with vllm.delayed_mlp(rank=0, seconds=1.2):
            vllm.complete([5, 6, 7], 8, "delayed")
        record = watcher.ended_request("delayed")
        sampled = watcher.steps()[-1]["sampled"]

    assert answer["choices"][0]["token_ids"] == case["output_ids"]
    assert (record["cause"], record["rank"], record["phase"]) == ("slow_rank", 0, "mlp")
    assert [(sampled[phase]["layers"], sampled[phase]["of"]) for phase in ("full_attn", "mlp")] == [(3, 30)] * 2
    assert "stepwatch:" not in vllm.log.read_text()
