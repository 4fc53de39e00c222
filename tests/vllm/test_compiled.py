"""A compiled model, as on a GPU: no Python runs in its layers, and only the collectives are marked."""

import json
from pathlib import Path

from test_eager import REFERENCE
from watcher import watching

from server import serving


def test_a_delayed_rank_is_named_with_its_phase_and_the_answer_is_unchanged(tmp_path: Path) -> None:
    case = json.loads(REFERENCE.read_text())["cases"][0]
    # vLLM's own tests set this, to trace the model and skip minutes of generating code.
    env = {"VLLM_CPU_CI_ENV": "1"}
    with (
        watching(tmp_path / "watcher.log", ["--slo", "itl<1s@99%", "--step-timeout=600s"]) as watcher,
        serving(tmp_path / "vllm.log", watcher.address, ["--no-async-scheduling"], env) as vllm,
    ):
        answer = vllm.complete(case["prompt_ids"], len(case["output_ids"]))
        with vllm.delayed_mlp(rank=0, seconds=1.2):
            vllm.complete([5, 6, 7], 8, "delayed")
        record = watcher.ended_request("delayed")
        profile = watcher.steps()[-1]["profile"]

    assert answer["choices"][0]["token_ids"] == case["output_ids"]
    assert (record["cause"], record["rank"], record["phase"]) == ("slow_rank", 0, "mlp")
    assert profile["full_attn_ns"] > 0
    assert not profile.get("embed_ns"), "only marks in the layers give this"
    assert "stepwatch:" not in vllm.log.read_text()
