"""Stages the incidents of `tests/stage_causes.py` on the official vLLM, with one rank. `tests/vllm/run stage` starts it.

The model is SmolLM2's tokenizer and width with two layers of random weights, so that a step is short.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from staging import scoring, watched
from watcher import free_port

from server import SLOW_CONNECTOR, serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scoring.add_arguments(parser)
    parser.add_argument("--executor", choices=["uni", "mp"], default="uni")
    arguments = parser.parse_args()
    flags = ["--enforce-eager", "--async-scheduling", "--distributed-executor-backend", arguments.executor]
    flags += ["--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 2}', *SLOW_CONNECTOR]
    address = f"127.0.0.1:{free_port()}"
    table = scoring.Table(arguments.verbose)
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder) / "log", address, flags, {"CPU_PLATFORM_COMPILE_BACKEND": "eager"}, ranks=1) as vllm,
        scoring.machine(arguments),
    ):
        pids = {"frontend": vllm.pid("frontend"), "scheduler": vllm.pid("engine"), "rank 0": vllm.pid("worker")}
        watched.stage_all(table, arguments, watched.Engine(int(vllm.url.rpartition(":")[2]), address, pids))
    sys.exit(not table.report(arguments.quick))


if __name__ == "__main__":
    main()
