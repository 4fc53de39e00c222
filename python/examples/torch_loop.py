"""A tensor-parallel MLP on gloo, in which rank 1 is slow. With `stepwatch watch` running:

STEPWATCH_ADDR=127.0.0.1:7070 torchrun --nproc-per-node 2 torch_loop.py
"""

import time

import stepwatch
import torch
import torch.distributed as dist

WIDTH = 1024
dist.init_process_group("gloo")
me = dist.get_rank()
ranks = dist.get_world_size()
layers = [(torch.randn(WIDTH, WIDTH), torch.randn(WIDTH, WIDTH)) for _ in range(4)]
rank = stepwatch.Rank(rank=me, ranks=ranks)


def forward(step: int) -> None:
    rank.begin(step)
    hidden = torch.ones(1, WIDTH)
    for up, down in layers:
        rank.enter("mlp")
        hidden = (hidden.tanh() @ up).relu() @ down
        if me == 1:
            time.sleep(0.005)
        rank.enter("nccl")
        dist.all_reduce(hidden)
    rank.end()


if me == 0:
    # One process also reports the steps. Here it has no scheduler, and nothing to prepare.
    loop = stepwatch.Loop(ranks=ranks, model="example")
    for step in range(500):
        loop.begin(step, kind="decode", rows=1, tokens=1)
        loop.dispatched()
        forward(step)
        loop.replied()
        loop.end()
    loop.close()
else:
    for step in range(500):
        forward(step)

rank.close()
dist.destroy_process_group()
