"""N-gram speculation in vLLM's model runner for GPUs, whose kernels run in Triton's interpreter."""

import json
from pathlib import Path

from fake_watcher import FakeWatcher

from server import FORKED, serving, tiny_model

# With no visible device vLLM keeps Triton, and so chooses that runner.
INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "TORCH_COMPILE_DISABLE": "1"}
NGRAM = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def test_drafts_are_timed_and_counted_as_vllm_counts_them(watcher: FakeWatcher, tmp_path: Path) -> None:
    flags = ["--enforce-eager", "--async-scheduling", "--speculative-config", json.dumps(NGRAM)]
    log = tmp_path / "log"
    with serving(
        log, f"127.0.0.1:{watcher.port}", flags, INTERPRETED | FORKED, ranks=1, model=tiny_model(tmp_path)
    ) as vllm:
        # The model comes to repeat itself, so the first drafts are wrong and later ones are right.
        vllm.complete([5, 7, 6, 7, 8, 9], 24, allowed_token_ids=[5, 6])
        watcher.wait_for("ended")
        watcher.wait_for_batches(30)
        drafted = vllm.metric("spec_decode_num_draft_tokens_total")
        accepted = vllm.metric("spec_decode_num_accepted_tokens_total")
        prefill, *decodes = watcher.received("step")
        drafts = [draft for step in decodes for draft in step.get("drafts", ())]

        with vllm.stream(24, "paused") as stream:
            vllm.arm_fault("worker", "sleep", 2)
            stream.read()
        watcher.wait_for_batches(30)

    assert (prefill["kind"], prefill["tokens"], prefill.get("draft_tokens")) == ("prefill", 6, None)
    assert all(step["kind"] == "decode" and step["tokens"] - step.get("draft_tokens", 0) == 1 for step in decodes)
    assert [sum(draft[column] for draft in drafts) for column in (1, 2)] == [drafted, accepted]
    assert 0 < accepted < drafted
    # The scheduler's thread launches each step before it takes the tokens of the one before, as on one GPU.
    rank_ns = {report["step"]: sum(ns for _, ns in report["spans"]) for report in watcher.received("spans")}
    assert max(rank_ns.values()) > 2e9
    assert all(step["wall_ns"] >= rank_ns[step["step"]] for step in watcher.received("step"))
    assert all(report["spans"][-1][0] == "draft" for report in watcher.received("spans"))
    assert "stepwatch:" not in log.read_text()
