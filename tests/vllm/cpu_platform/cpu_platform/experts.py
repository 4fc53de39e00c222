"""A mixture's experts, and the collectives that data-parallel replicas share them through."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


def apply(
    _experts: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    **_: Any,
) -> None:
    local_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    total = torch.zeros_like(hidden_states)
    for expert in range(len(w1)):
        gate, up = (hidden_states @ w1[expert].T).chunk(2, dim=-1)
        weights = (topk_weights * (local_ids == expert)).sum(dim=-1, keepdim=True)
        total += weights * (silu(gate) * up @ w2[expert].T)
    output.copy_(total)


def own_rows(communicator: Any, sizes: list[int]) -> slice:
    start = sum(sizes[: communicator.rank_in_group])
    return slice(start, start + sizes[communicator.rank_in_group])


def all_gatherv(communicator: Any, tensors: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
    gathered = []
    for tensor in tensors:
        whole = tensor.new_zeros((sum(sizes), *tensor.shape[1:]))
        whole[own_rows(communicator, sizes)] = tensor
        torch.distributed.all_reduce(whole, group=communicator.device_group)
        gathered.append(whole)
    return gathered


def reduce_scatterv(communicator: Any, tensor: Tensor, dim: int, sizes: list[int]) -> Tensor:
    torch.distributed.all_reduce(tensor, group=communicator.device_group)
    return tensor[own_rows(communicator, sizes)]


def install() -> None:
    CPUUnquantizedExperts.process_weights_after_loading = lambda experts, layer: None
    CPUUnquantizedExperts.apply = apply
    CpuCommunicator.all_gatherv = all_gatherv
    CpuCommunicator.reduce_scatterv = reduce_scatterv
