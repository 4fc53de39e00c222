"""Building a batch's inputs and applying its tokens. `slots` gives each row's place in the tables of requests."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def rows(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int, int]]:
    """Each row's index, its slot, and where its tokens start and end."""
    for row, (slot, (start, end)) in enumerate(zip(slots.tolist(), pairwise(starts.tolist()))):
        yield row, slot, start, end


def prompt_inputs(
    inputs: Tensor, _: Tensor, slots: Tensor, starts: Tensor, tokens: Tensor, prefill_lens: Tensor, computed: Tensor
) -> None:
    for _row, slot, start, end in rows(slots, starts):
        done = int(computed[slot])
        if done < prefill_lens[slot]:
            inputs[start:end] = tokens[slot, done : done + end - start]


def positions_and_lengths(slots: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor) -> None:
    lengths.zero_()
    for row, slot, start, end in rows(slots, starts):
        done = int(computed[slot])
        lengths[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def decode_inputs(
    inputs: Tensor, slots: Tensor, sampled: Tensor, starts: Tensor, lengths: Tensor, prefill_lens: Tensor, *_: Any
) -> Tensor:
    """Returns the tokens whose logits are wanted."""
    for row, slot, _start, end in rows(slots, starts):
        if lengths[row] > prefill_lens[slot]:
            inputs[end - 1] = sampled[slot, 0]
    return starts[1 : len(slots) + 1].long() - 1


def gather_blocks(table: Tensor, output: Tensor, slots: Tensor, *_: Any) -> None:
    output[: len(slots)] = table[slots]


def cache_slots(
    table: Tensor, output: Tensor, slots: Tensor, starts: Tensor, positions: Tensor, block_size: int, *_: Any
) -> None:
    for _row, slot, start, end in rows(slots, starts):
        own = positions[start:end]
        output[start:end] = table[slot, own // block_size] * block_size + own % block_size


def apply_tokens(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    _bin_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    _rejected_counts: Tensor,
    starts: Tensor,
    tokens: Tensor,
    total_lens: Tensor,
) -> None:
    for row, slot, start, end in rows(slots, starts):
        computed[slot] += end - start
        if sampled_counts[row]:
            last_sampled[slot] = sampled[row, 0]
            tokens[slot, total_lens[slot]] = sampled[row, 0]
            total_lens[slot] += 1


def next_prompt_tokens(count: int, starts: Tensor, slots: Tensor, computed: Tensor, tokens: Tensor) -> Tensor:
    """The token after each input, for scoring a prompt."""
    following = torch.zeros(count, dtype=torch.int64)
    for _row, slot, start, end in rows(slots, starts):
        first = int(computed[slot]) + 1
        following[start:end] = tokens[slot, first : first + end - start]
    return following


OPERATIONS: dict[str, Callable[..., Any]] = {
    "prepare_prefill_inputs_cpu": prompt_inputs,
    "prepare_pos_seq_lens_cpu": positions_and_lengths,
    "combine_sampled_and_draft_tokens_cpu": decode_inputs,
    "gather_block_table_cpu": gather_blocks,
    "compute_slot_mapping_cpu": cache_slots,
    "post_update_cpu": apply_tokens,
    "get_prompt_logprobs_token_ids_cpu": next_prompt_tokens,
    "gumbel_sample_cpu": lambda logits, *_: logits.argmax(dim=-1),
}
