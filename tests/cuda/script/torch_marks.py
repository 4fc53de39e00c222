"""The plugins' marks in a model that is captured in a CUDA graph, on a GPU. It prints its figures as JSON.

A product stands in for each attention operation and each all-reduce, so one GPU is enough.
"""

import json
import os
import statistics
import time
from typing import Any

import torch
from stepwatch._plugin.hooks import Instrument
from stepwatch._plugin.layers import Layer
from stepwatch._plugin.marks import RankMarks, make_marks

from python.tests.fake_watcher import FakeWatcher

LAYERS = 32
STEPS = 100
# The MLP is this many products, and the mixer is one.
MLP_PRODUCTS = 4


class Operation:
    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix

    def run(self) -> None:
        torch.mm(self._matrix, self._matrix)


class Model:
    def __init__(self, tensor_parallel: bool) -> None:
        matrix = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
        self.tensor_parallel = tensor_parallel
        self.product = Operation(matrix)
        self.all_reduce = Operation(matrix)
        self.layers = [Layer(None, Operation(matrix), "full_attn") for _ in range(LAYERS)]

    def forward(self) -> None:
        self._reduce()
        for layer in self.layers:
            layer.mixer.run()
            self._reduce()
            for _ in range(MLP_PRODUCTS):
                self.product.run()
            self._reduce()

    def _reduce(self) -> None:
        if self.tensor_parallel:
            self.all_reduce.run()

    def watch(self, marks: RankMarks) -> None:
        instrument = Instrument("the marks")
        marks.watch_collective(instrument, self.all_reduce, "run")
        marks.watch_forward(instrument, self)
        marks.watch_attention(
            instrument, self.layers, lambda layer: [(layer.mixer, "run")], tensor_parallel=self.tensor_parallel
        )


def measure(stamps: str | None, tensor_parallel: bool) -> tuple[list[Any], float]:
    """Each step's report, and the median microseconds that the host spends on its marks."""
    watcher = FakeWatcher()
    os.environ.update(STEPWATCH_ADDR=f"127.0.0.1:{watcher.port}", STEPWATCH_STAMPS=stamps or "sampled")
    model = Model(tensor_parallel)
    marks = make_marks(0, 1, "cuda:0", {"run": None, "replica": None})
    if stamps is not None:
        model.watch(marks)
    model.forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model.forward()
    host_ns = []
    for step in range(STEPS):
        started = time.perf_counter_ns()
        marks.begin(step)
        begun = time.perf_counter_ns()
        graph.replay()
        replayed = time.perf_counter_ns()
        marks.pause()
        for stage in ("sample", "lm_head", "sample"):
            marks.stage(stage)
        marks.end()
        host_ns.append(begun - started + time.perf_counter_ns() - replayed)
    reports = watcher.wait_for("spans", STEPS)
    marks.rank.close()
    watcher.stop()
    return reports, statistics.median(host_ns) / 1000


def median_ns(reports: list[Any], phase: str | None = None) -> float:
    return float(statistics.median(sum(ns for name, ns in each["spans"] if phase in (None, name)) for each in reports))


def check_sampled(reports: list[Any]) -> None:
    if any(report["sampled"] != {"full_attn": [3, LAYERS], "mlp": [3, LAYERS]} for report in reports):
        raise RuntimeError("a replay lost the marks of a sampled layer")
    ratio = median_ns(reports, "mlp") / median_ns(reports, "full_attn")
    if not 0.75 < ratio / MLP_PRODUCTS < 1.25:
        raise RuntimeError(f"an MLP of {MLP_PRODUCTS} products took {ratio:.2f} times as long as a mixer of one")


def main() -> None:
    check_sampled(measure("sampled", tensor_parallel=False)[0])
    sampled, host_us = measure("sampled", tensor_parallel=True)
    check_sampled(sampled)
    plain_ns = median_ns(measure(None, tensor_parallel=True)[0])
    figures = {
        "sampled_device_cost": median_ns(sampled) / plain_ns - 1,
        "full_device_cost": median_ns(measure("full", tensor_parallel=True)[0]) / plain_ns - 1,
        "sampled_host_us": host_us,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
