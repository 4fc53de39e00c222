"""Running one part of `on_gpu`: its steps, its processes and its time limit."""

import importlib.util
import math
import os
import shlex
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from .pack import BINARIES

STEPWATCH = BINARIES / "stepwatch"
TESTS = BINARIES / "cuda"

Command = Sequence[str | Path | int]


@dataclass(frozen=True)
class Machine:
    stand_ins: Path | None
    trained: Path | None

    def set_environment(self) -> None:
        # Ranks on one card wait for each other's kernels, and would hang if their streams shared a hardware queue.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        if self.stand_ins:
            os.environ["LD_LIBRARY_PATH"] = os.environ["XDG_CACHE_HOME"] = str(self.stand_ins)
            os.environ["PATH"] += os.pathsep + str(Path("tests/cuda/stand_in").resolve())
            return
        # NVIDIA's Python packages, which PyTorch brings, hold NVRTC, cuBLAS and NCCL.
        nvidia = importlib.util.find_spec("nvidia")
        packages = [
            folder
            for root in (nvidia and nvidia.submodule_search_locations) or []
            for folder in Path(root).glob("*/lib")
        ]
        folders = [os.environ.get("LD_LIBRARY_PATH"), *map(str, packages), "/usr/local/cuda/lib64"]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        os.environ["PATH"] += os.pathsep + "/usr/local/cuda/bin"

    def shape(self, size: str) -> Path:
        """The folder of a dense Qwen3.5 of this size, or of a mixture for `experts`."""
        if size == "experts":
            return Path("tests/fixtures/qwen3_moe" if self.stand_ins else "benches/shapes/qwen3-30b-a3b-12-layers")
        return Path("tests/fixtures/qwen3_5_text" if self.stand_ins else f"benches/shapes/qwen3.5-{size}")

    def scaled(self, count: int) -> int:
        """A number of tokens or streams, which the stand-ins take far fewer of."""
        return -(-count // 16) if self.stand_ins else count


class OutOfTime(BaseException):
    """Ends the whole part, unlike an error in one of its steps."""


class Skipped(Exception):
    """This machine cannot run the step."""


@dataclass
class Run:
    """What a part works with."""

    machine: Machine
    log: TextIO
    steps: dict[str, dict[str, Any]] = field(default_factory=dict)

    @contextmanager
    def step(self, name: str) -> Iterator[dict[str, Any]]:
        """Gives the place for the step's results. An error fails the step, and the part goes on."""
        print(f"-- {name}", file=self.log)
        results = self.steps[name] = {"status": "failed"}
        try:
            yield results
            results["status"] = "passed"
        except Skipped as reason:
            results |= {"status": "skipped", "reason": str(reason)}
        except Exception as error:  # noqa: BLE001 - nothing may stop the run
            results["error"] = f"{type(error).__name__}: {error}"[-1000:]
            traceback.print_exc(file=self.log)
        finally:
            print(
                f"  {name}: {results['status']}",
                results.get("error", ""),
                *results.get("targets", []),
                sep="  ",
                flush=True,
            )

    @contextmanager
    def process(self, command: Command, **streams: Any) -> Iterator["subprocess.Popen[str]"]:
        """Ends the process, and any that it has started, on the way out."""
        words = list(map(str, command))
        print("$", shlex.join(words), file=self.log)
        process = subprocess.Popen(words, text=True, process_group=0, **streams)
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # One that is stuck in the driver may never end.
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)

    def execute(self, command: Command, limit: float | None = None) -> "subprocess.CompletedProcess[str]":
        with self.process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            out, err = process.communicate(timeout=limit)
        print(out, err, sep="", file=self.log)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def succeed(self, command: Command, limit: float | None = None) -> "subprocess.CompletedProcess[str]":
        done = self.execute(command, limit)
        if done.returncode != 0:
            raise RuntimeError(f"exit status {done.returncode}: {(done.stdout + done.stderr)[-800:]}")
        return done


@dataclass(frozen=True)
class Part:
    run: Callable[[Run], None]
    # In seconds.
    limit: float


def note_target(results: dict[str, Any], key: str, *, at_least: float = -math.inf, under: float = math.inf) -> None:
    """A missed target is a finding, and no failure."""
    outcome = "meets" if at_least <= results[key] < under else "misses"
    target = f"at least {at_least:g}" if math.isfinite(at_least) else f"under {under:g}"
    results.setdefault("targets", []).append(f"{key} {results[key]:.4g} {outcome} {target}")


def run_part(name: str, part: Part, machine: Machine, log: TextIO) -> dict[str, Any]:
    def time_out(*_: object) -> None:
        raise OutOfTime

    print(f"== {name}", flush=True)
    print(f"== {name}", file=log)
    run = Run(machine, log)
    started = time.monotonic()
    signal.signal(signal.SIGALRM, time_out)
    signal.setitimer(signal.ITIMER_REAL, part.limit)
    try:
        part.run(run)
    except OutOfTime:
        run.steps["the time limit"] = {"status": "failed", "error": f"the part did not end within {part.limit} s"}
    except Exception as error:  # noqa: BLE001 - nothing may stop the run
        run.steps["the part itself"] = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
        traceback.print_exc(file=log)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    statuses = {step["status"] for step in run.steps.values()}
    status = next((status for status in ("failed", "passed", "skipped") if status in statuses), "failed")
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "steps": run.steps}
