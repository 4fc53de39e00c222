"""A step's rows and drafts, from what vLLM's scheduler and its model runner give each other."""

from collections.abc import Container, Iterator
from typing import Any

from .._plugin.steps import Row, decode_shape, step_shape


def shape(output: Any, draft_tokens: int) -> dict[str, Any]:
    cached = output.scheduled_cached_reqs
    # Most steps only decode, and that is found with no Python for each row.
    has_one_token_each = output.total_num_scheduled_tokens - draft_tokens == len(cached.req_ids)
    if has_one_token_each and all(cached.num_output_tokens):
        return decode_shape(cached.req_ids, sum(cached.num_computed_tokens))
    return step_shape(_rows(output))


def _rows(output: Any) -> Iterator[Row]:
    scheduled = output.num_scheduled_tokens
    drafts = output.scheduled_spec_decode_tokens
    cached = output.scheduled_cached_reqs
    for key, context, generated in zip(cached.req_ids, cached.num_computed_tokens, cached.num_output_tokens):
        tokens = scheduled[key] - len(drafts[key]) if key in drafts else scheduled[key]
        # After a preemption, generated tokens are recomputed as prefill.
        yield key, tokens > 1 or not generated, tokens, context
    for new in output.scheduled_new_reqs:
        yield new.req_id, True, scheduled[new.req_id] - len(drafts.get(new.req_id, ())), new.num_computed_tokens


def count_draft_tokens(output: Any) -> int:
    """This includes the slots that a drafter left empty, since the model computes those too."""
    return sum(map(len, output.scheduled_spec_decode_tokens.values()))


def verified_drafts(output: Any, model_output: Any, requests: Container[str]) -> list[tuple[str, int, int]]:
    """Call this before the scheduler cuts off the tokens after a stop. `requests` are those that have not ended."""
    drafts = output.scheduled_spec_decode_tokens
    keys = model_output.req_ids
    # A runner that does not count its drafts has filled every slot.
    counts = model_output.num_verified_tokens_per_req or [len(drafts.get(key, ())) for key in keys]
    # One token of each row is the model's own.
    return [
        (key, count, len(tokens) - 1)
        for key, count, tokens in zip(keys, counts, model_output.sampled_token_ids)
        if count and tokens and key in requests
    ]
