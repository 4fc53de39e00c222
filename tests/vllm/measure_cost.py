"""What the plugin costs inside the real vLLM, in steps of 64 rows on one compiled rank. `tests/vllm/run cost` starts it."""

import json
import os
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from watcher import eventually, watching

from server import FORKED, TRACED, serving, tiny_model

ROWS = 64
STEPS = 100
FLAGS = ["--async-scheduling", "--max-num-seqs", str(ROWS), "--num-gpu-blocks-override", "1024"]
FLAGS += ["--kv-cache-memory-bytes", "400000000"]
# The classes whose hooks run in the scheduler and in the API server. The others are the rank's.
PARTS = {"AsyncScheduler": "scheduler", "StructuredOutputManager": "scheduler", "OutputProcessor": "API server"}


def run(folder: Path) -> None:
    path = os.pathsep.join([str(Path(__file__).parent / "cost"), os.environ.get("PYTHONPATH", "")])
    env = TRACED | FORKED | {"PYTHONPATH": path, "COST_FOLDER": str(folder)}
    with (
        ThreadPoolExecutor(1) as pool,
        watching(folder / "watcher.log", ["--step-timeout=600s"]) as watcher,
        serving(folder / "vllm.log", watcher.address, FLAGS, env, ranks=1, model=tiny_model(folder)) as vllm,
    ):
        pool.submit(vllm.complete, [[5, 6, 7 + row] for row in range(ROWS)], 4 * STEPS)
        for moment, steps in (("start", 20), ("bypass", 20 + STEPS), ("end", 20 + 2 * STEPS)):
            while vllm.metric("generation_tokens_total") < steps * ROWS:
                time.sleep(1)
            (folder / moment).mkdir()
            eventually(lambda moment=moment: len(list((folder / moment).iterdir())) == 2)
        time.sleep(0.5)


def undisturbed_mean(times: list[float]) -> float:
    """It leaves out the slowest twentieth, in which the thread may have lost its core."""
    return statistics.fmean(sorted(times)[: len(times) - len(times) // 20])


def samples_us(folder: Path, first: str, last: str) -> dict[str, list[float]]:
    samples: defaultdict[str, list[float]] = defaultdict(list)
    for file in (folder / last).iterdir():
        before, after = (json.loads((folder / moment / file.name).read_text()) for moment in (first, last))
        for name, times in after.items():
            samples[name] += [ns / 1000 for ns in times[len(before.get(name, ())) :]]
    return {name: times for name, times in samples.items() if len(times) > 1}


def report(folder: Path) -> None:
    samples = samples_us(folder, "start", "bypass")
    timers = samples_us(folder, "bypass", "end")
    holds = {name: samples.pop(name) for name in list(samples) if name.startswith("GIL")}
    steps = len(samples["AsyncScheduler.schedule"])
    parts: Counter[str] = Counter()
    print(f"µs in each of {steps} steps, and those of the timers, which have been taken away")
    for name, times in samples.items():
        us, timers_us = (undisturbed_mean(each) * len(times) / steps for each in (times, timers[name]))
        parts["layers" if name.endswith(".forward") else PARTS.get(name.partition(".")[0], "rank")] += us - timers_us
        print(f"  {name:44}{us - timers_us:7.1f}{timers_us:7.1f}")
    for name, us in [*parts.items(), ("in all", parts.total())]:
        print(f"{name:46}{us:7.1f}")
    print("µs for which a sender holds the GIL, by where it lets go: count, median, p90, p99")
    for name, times in [*holds.items(), ("in all", [us for each in holds.values() for us in each])]:
        cuts = statistics.quantiles(times, n=100, method="inclusive")
        print(f"  {name:44}{len(times):7}{cuts[49]:7.0f}{cuts[89]:7.0f}{cuts[98]:7.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        run(Path(temporary))
        report(Path(temporary))
