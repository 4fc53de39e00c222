"""The shape of a step, from the output of vLLM's scheduler."""

from types import SimpleNamespace
from typing import Any

from stepwatch.vllm import _batch


def scheduled(cached: dict[str, tuple[int, int, int]], new: dict[str, int], drafts: dict[str, list[int]]) -> Any:
    """A cached row has its tokens, its context and how many tokens it has generated."""
    tokens = {key: row[0] for key, row in cached.items()} | new
    return SimpleNamespace(
        num_scheduled_tokens=tokens,
        total_num_scheduled_tokens=sum(tokens.values()),
        scheduled_spec_decode_tokens=drafts,
        scheduled_new_reqs=[SimpleNamespace(req_id=key, num_computed_tokens=0) for key in new],
        scheduled_cached_reqs=SimpleNamespace(
            req_ids=list(cached),
            num_computed_tokens=[row[1] for row in cached.values()],
            num_output_tokens=[row[2] for row in cached.values()],
        ),
    )


def shape(output: Any) -> dict[str, Any]:
    return _batch.shape(output, _batch.count_draft_tokens(output))


def test_drafts_are_not_prompt_tokens_beside_a_prefill() -> None:
    mixed = shape(scheduled({"drafting": (4, 50, 9)}, {"new": 3}, {"drafting": [-1] * 3}))
    assert (mixed["kind"], mixed["decode"], mixed["prefill"]) == ("mixed", ["drafting"], ["new"])
    assert (mixed["decode_context"], mixed["prompt_context"]) == (50, 0 + 1 + 2)


def test_a_prompts_last_token_and_a_recomputed_answer_are_prefill() -> None:
    assert shape(scheduled({"last": (1, 32, 0), "plain": (1, 7, 2)}, {}, {}))["prefill"] == ["last"]
    assert shape(scheduled({"preempted": (5, 32, 9)}, {}, {}))["kind"] == "prefill"


def test_only_drafts_that_were_verified_for_a_living_request_count() -> None:
    output = scheduled({}, {}, {key: [-1] * 3 for key in ("kept", "empty", "ended")})
    model_output = SimpleNamespace(
        req_ids=["empty", "kept", "ended"], num_verified_tokens_per_req=[0, 3, 3], sampled_token_ids=[[1], [1, 2], [1]]
    )
    assert _batch.verified_drafts(output, model_output, {"kept", "empty"}) == [("kept", 3, 1)]
