"""Starts the real SGLang on one or two CPU ranks, and acts as its client."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from watcher import direct, free_port, total

from server import TIMEOUT_SECONDS, Vllm

ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    # Without these it looks for the network.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
FLAGS = [
    "--host=127.0.0.1",
    "--served-model-name=smol",
    "--device=cpu",
    "--attention-backend=torch_native",
    "--disable-custom-all-reduce",
    "--dtype=float32",
    "--enable-metrics",
    # Otherwise each idle scheduler keeps a core busy.
    "--sleep-on-idle",
    # A few requests fill either the batch or the cache.
    "--max-running-requests=4",
    "--max-total-tokens=300",
    "--context-length=256",
]


class Sglang(Vllm):
    """The two engines take the same requests on OpenAI's routes."""

    def metric(self, name: str, **labels: object) -> float:
        with self.open("/metrics") as response:
            return total(response.read().decode(), f"sglang:{name}", **labels)

    def send(self, path: str, body: dict[str, Any], headers: dict[str, str]) -> bytes:
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        request.add_header("Content-Type", "application/json")
        with direct.open(request, timeout=TIMEOUT_SECONDS) as response:
            return bytes(response.read())

    def is_ready(self) -> bool:
        """`/health` would generate a token, and answers before the garbage collector has been frozen."""
        return "ready to roll" in self.log.read_text()


@contextmanager
def serving(
    log: Path, address: str, flags: Sequence[str], launcher: Sequence[str] = (), env: dict[str, str] | None = None
) -> Iterator[Sglang]:
    port = free_port()
    command = [*launcher, sys.executable, "-m", "sglang.launch_server", f"--port={port}"]
    command += ["--model-path", os.environ["STEPWATCH_SGLANG_MODEL"], *FLAGS, *flags]
    variables = os.environ | ENVIRONMENT | (env or {}) | {"STEPWATCH_ADDR": address}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=variables, stdout=output, stderr=output, start_new_session=True)
    try:
        sglang = Sglang(f"http://127.0.0.1:{port}", log, process)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not sglang.is_ready():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(0.5)
        yield sglang
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
