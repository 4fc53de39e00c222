"""Paged attention. A cache is [blocks, KV heads, block size, head size]."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def store(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    block_size = key_cache.shape[2]
    blocks = slots // block_size
    offsets = slots % block_size
    key_cache[blocks, :, offsets] = key
    value_cache[blocks, :, offsets] = value


def read(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    used = -(-length // cache.shape[2])
    return cache[blocks[:used]].transpose(0, 1).flatten(1, 2)[None, :, :length]


def attend(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    **_: Any,
) -> None:
    for (start, end), length, blocks in zip(pairwise(query_start_loc.tolist()), seq_lens.tolist(), block_table):
        queries = query[None, start:end].transpose(1, 2)
        keys = read(key_cache, blocks, length)
        values = read(value_cache, blocks, length)
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        attended = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        output[start:end] = attended[0].transpose(0, 1)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "cpu_attn_get_scheduler_metadata": lambda **_: None,
    "cpu_attn_reshape_and_cache": store,
    "cpu_attention_with_kv_cache": attend,
}
