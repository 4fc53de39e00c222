"""The parts of `on_gpu`. Speed targets are for an H100."""

import json
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from .client import Client, free_port
from .harness import STEPWATCH, TESTS, Command, Part, Run, Skipped, note_target

# One test that hangs must leave the others their time.
TEST_LIMIT = 200
SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}


def has_two_gpus(run: Run) -> bool:
    return bool(run.machine.stand_ins) or run.succeed(["nvidia-smi", "-L"], 20).stdout.count("GPU ") > 1


def check(run: Run) -> None:
    """The self-test, the libraries, the timer's tick and the copy rate."""
    for device in ("cuda", "cuda:0,0", "cuda:0,1"):
        with run.step(device) as results:
            if device == "cuda:0,1" and not has_two_gpus(run):
                raise Skipped("there is one GPU, so no NCCL collective has run")
            results |= json.loads(run.execute([STEPWATCH, "check", "--json", "--device", device]).stdout)["cuda"]
            if results["failure"]:
                raise RuntimeError(results["failure"])
            note_target(results, "self_test_seconds", under=2)


def test_names(run: Run, module: str) -> list[str]:
    lines = run.succeed([TESTS, "--ignored", "--list"]).stdout.splitlines()
    return [line.removeprefix(f"{module}::").removesuffix(": test") for line in lines if line.startswith(f"{module}::")]


def test_command(run: Run, module: str, name: str) -> Command:
    return [TESTS, "--ignored", "--exact", f"{'external_host' if run.machine.stand_ins else module}::{name}"]


def expect_one_pass(run: Run, command: Command) -> None:
    if " 1 passed;" not in run.succeed(command, TEST_LIMIT).stdout:
        raise RuntimeError("no such test ran")


def run_tests(run: Run, module: str) -> None:
    """A process for each, since a device fault breaks CUDA for the rest of its process."""
    for name in test_names(run, module):
        with run.step(name):
            expect_one_pass(run, test_command(run, module, name))


def nccl(run: Run) -> None:
    if has_two_gpus(run):
        return run_tests(run, "two_gpus")
    with run.step("NCCL"):
        raise Skipped("there is one GPU, so no NCCL collective has run")


def nccl_launches(run: Run) -> None:
    """Non-blocking NCCL may start a thread for each collective that is not in a graph, as none of a prefill's are."""
    with run.step("collectives in a graph and outside one") as results:
        if not has_two_gpus(run):
            raise Skipped("there is one GPU, so no NCCL collective has run")
        for name, flags in (("in_graph", []), ("launched", ["--no-graphs"])):
            figures = bench(run, "0.8b", 1, *flags, device="cuda:0,1")
            results[name] = {"nccl_ns": figures["profile"]["nccl_ns"], "step_ns": figures["step_p50_ns"]}
        results["launch_cost_ns"] = results["launched"]["nccl_ns"] - results["in_graph"]["nccl_ns"]
        for device in ("cuda", "cuda:0,1"):
            figures = bench(run, "0.8b", 1, "--step-tokens", run.machine.scaled(2048), prompt_len=2048, device=device)
            results[f"prefill_tokens_per_second on {device}"] = figures["prefill_tokens_per_second"]


def sanitizer(run: Run) -> None:
    """Single ranks only: the sanitizer does not promise to run two streams' kernels at once."""
    # cuBLAS's kernels are not ours to check. Attention loads whole pages, and masks what has not been written.
    cublas = ["nvjet", "gemm"]
    for tool, exempt in (("memcheck", []), ("racecheck", cublas), ("synccheck", cublas), ("initcheck", ["attend"])):
        with run.step(tool):
            test = test_command(run, "gpu", "the_self_test_passes_on_one_rank")
            filters = [word for name in exempt for word in ("--kernel-name-exclude", f"kns={name}")]
            expect_one_pass(run, ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1, *filters, *test])


def random_model(run: Run, size: str, device: str = "cuda") -> Command:
    return ["--device", device, "--random-weights", "--model", run.machine.shape(size)]


def bench(
    run: Run, size: str, batch: int, *flags: str | int, prompt_len: int = 128, steps: int = 128, device: str = "cuda"
) -> Any:
    scaled = run.machine.scaled
    sizes: Command = ["--batch", scaled(batch), "--prompt-len", scaled(prompt_len), "--steps", scaled(steps)]
    model = random_model(run, size, device)
    return json.loads(run.succeed([STEPWATCH, "bench", "--json", *model, *sizes, *flags]).stdout)[0]


def decode_and_prefill(run: Run, size: str, shares: dict[int, float | None], prefill: float | None) -> None:
    for batch, share in shares.items():
        with run.step(f"batch {batch}") as results:
            results |= bench(run, size, batch)
            if share:
                note_target(results, "bandwidth_share", at_least=share)
            if batch == 1:
                note_target(results, "tp_barrier_p50_ns", under=20_000)
    if prefill:
        with run.step("prefill of 2,048 tokens") as results:
            results |= bench(run, size, 1, "--step-tokens", run.machine.scaled(2048), prompt_len=2048)
            note_target(results, "prefill_tokens_per_second", at_least=prefill)


def speed_small(run: Run) -> None:
    decode_and_prefill(run, "0.8b", {1: 0.6, 4: None, 32: 0.6, 128: None}, 60_000)
    with run.step("a context of 8,192 tokens") as results:
        results |= bench(run, "0.8b", 1, prompt_len=8192)


def speed_experts(run: Run) -> None:
    decode_and_prefill(run, "experts", {1: None, 8: None, 32: None}, None)
    with run.step("prefill of 2,048 tokens") as results:
        results |= bench(run, "experts", 1, "--step-tokens", run.machine.scaled(2048), prompt_len=2048)


def clock(run: Run) -> None:
    with run.step("the phases against CUDA events") as results:
        flags: Command = ["--batch", 1, "--prompt-len", 1, "--steps", 1, "--log-level", "debug", "--log-format", "json"]
        log = run.succeed([STEPWATCH, "bench", *random_model(run, "0.8b"), *flags]).stderr
        # The earlier ones are the self-test's.
        last = [json.loads(line) for line in log.splitlines() if '"events_ns"' in line][-1]
        results |= {key: last[key] for key in ("phases_ns", "events_ns")}
        results["difference"] = abs(1 - last["phases_ns"] / last["events_ns"])
        note_target(results, "difference", under=0.02)
    with run.step("the cost of profiling") as results:
        variants: list[list[str]] = [[], ["--no-profile"], ["--no-profile", "--no-progress-marks"]]
        rounds = [[bench(run, "0.8b", 1, *flags, steps=500)["step_p50_ns"] for flags in variants] for _ in range(3)]
        results["steps_ns_profiled_unprofiled_and_unmarked"] = rounds
        results["cost_of_readings"] = statistics.median(profiled / marked - 1 for profiled, marked, _ in rounds)
        results["cost"] = statistics.median(profiled / bare - 1 for profiled, _, bare in rounds)
        note_target(results, "cost", under=0.01)


@contextmanager
def serving(run: Run, flags: Command) -> Iterator[Client]:
    port = free_port()
    with run.process([STEPWATCH, "serve", "--port", port, *flags], stdout=run.log, stderr=run.log) as server:
        client = Client(port)
        client.wait_until_ready(server)
        yield client


def time_per_token(run: Run, client: Client, options: dict[str, Any]) -> float:
    """The median over 32 streams, in nanoseconds, once every prefill has ended."""
    streams, prompt_len, tokens = map(run.machine.scaled, (32, 128, 128))
    bodies = [
        {"prompt": [stream] * prompt_len, "max_tokens": tokens, "seed": stream} | options for stream in range(streams)
    ]
    pool = ThreadPoolExecutor(streams)
    try:
        arrivals = list(pool.map(client.token_times, bodies))
    finally:
        # After the time limit, the streams end only with the server.
        pool.shutdown(wait=False)
    if any(len(times) != tokens for times in arrivals):
        raise RuntimeError(f"a stream did not have {tokens} tokens")
    half = tokens // 2
    return statistics.median((times[-1] - times[-1 - half]) / half for times in arrivals) * 1e9


def http(run: Run) -> None:
    step_ns = bench(run, "0.8b", 32)["step_p50_ns"]
    with serving(run, [*random_model(run, "0.8b"), "--max-batch", run.machine.scaled(32)]) as client:
        with run.step("a seed repeats a sampled answer") as results:
            body = {"prompt": [1, 2, 3], "max_tokens": 16, "logprobs": 5, "presence_penalty": 0.5} | SAMPLED
            first, again, other = (client.complete(body | {"seed": seed})["token_ids"] for seed in (1, 1, 2))
            if not first == again != other:
                raise RuntimeError(f"the seeds 1, 1 and 2 gave {first}, {again} and {other}")
        for name, options in (("greedy", {"temperature": 0.0}), ("sampled", SAMPLED), ("top-p alone", {"top_p": 0.95})):
            with run.step(f"32 streams, {name}") as results:
                results["time_per_token_ns"] = time_per_token(run, client, options)
                results["ratio_to_bench"] = results["time_per_token_ns"] / step_ns
                note_target(results, "ratio_to_bench", under=1.1)


def transformers(run: Run) -> None:
    with run.step("a random Qwen3.5-0.8B") as results:
        script: Command = [sys.executable, "-B", "-m", "tests.cuda.script.against_transformers"]
        results |= json.loads(run.succeed([*script, STEPWATCH, run.machine.shape("0.8b")]).stdout.splitlines()[-1])
        if results["our_error"] > 1.5 * results["their_bf16_error"]:
            raise RuntimeError("our logprobs are over half as far again from f32 as those of transformers in bf16")


def measure_with_torch(run: Run, module: str) -> dict[str, Any]:
    """Runs a module of this package with the Python client on its path. Its last line is its results."""
    if run.machine.stand_ins:
        raise Skipped("PyTorch does not run on the stand-ins")
    script: Command = ["env", "PYTHONPATH=python/src", sys.executable, "-B", "-m", f"tests.cuda.script.{module}"]
    results: dict[str, Any] = json.loads(run.succeed(script).stdout.splitlines()[-1])
    return results


def torch_clock(run: Run) -> None:
    with run.step("the Python client's stamps against CUDA events") as results:
        results |= measure_with_torch(run, "torch_clock")
        note_target(results, "difference", under=0.02)
        # 1% of a step of 15 ms, with 65 collectives.
        note_target(results, "ns_per_stamp", under=1_100)


def torch_marks(run: Run) -> None:
    with run.step("the plugins' sampled marks in a captured model") as results:
        results |= measure_with_torch(run, "torch_marks")
        note_target(results, "sampled_device_cost", under=0.01)
        note_target(results, "sampled_host_us", under=50)


def trained(run: Run) -> None:
    with run.step("SmolLM2's answer") as results:
        if not run.machine.trained:
            raise Skipped("no trained model fits in the pack; give --trained")
        flags: Command = ["--device", "cuda", "--model", run.machine.trained, "--max-tokens", 8, "--step-tokens", 64]
        results["answer"] = run.succeed([STEPWATCH, "generate", *flags, "What is the capital of France?"]).stdout.split(
            "\n"
        )[0]
        if results["answer"] != "The capital of France is Paris.":
            raise RuntimeError("that is not its answer on the CPU")


# Most valuable first.
PARTS = {
    "check": Part(check, 150),
    "one_rank": Part(lambda run: run_tests(run, "gpu"), 400),
    "speed_0.8b": Part(speed_small, 200),
    "transformers": Part(transformers, 400),
    "clock": Part(clock, 200),
    "torch_clock": Part(torch_clock, 150),
    "torch_marks": Part(torch_marks, 150),
    "http": Part(http, 150),
    "speed_4b": Part(lambda run: decode_and_prefill(run, "4b", {1: 0.8, 32: 0.7}, 20_000), 200),
    "large_pools": Part(lambda run: run_tests(run, "large_gpu"), 200),
    "speed_experts": Part(speed_experts, 300),
    "sanitizer": Part(sanitizer, 400),
    "shared_card": Part(lambda run: run_tests(run, "shared_gpu"), 480),
    "nccl": Part(nccl, 400),
    "nccl_launches": Part(nccl_launches, 200),
    "trained": Part(trained, 200),
    "speed_27b": Part(lambda run: decode_and_prefill(run, "27b", {1: 0.88, 32: None}, None), 400),
}
