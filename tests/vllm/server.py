"""Starts the real vLLM on one or two CPU ranks, and acts as its client."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from watcher import direct, free_port, total

Process = Literal["engine", "worker"]

TIMEOUT_SECONDS = 900
FIXTURES = Path(__file__).parent.parent / "fixtures"
# vLLM's own tests set this, to trace the model and skip minutes of generating code.
TRACED = {"VLLM_CPU_CI_ENV": "1", "CPU_PLATFORM_COMPILE_BACKEND": "eager"}
SLOW_CONNECTOR = [
    "--kv-transfer-config",
    '{"kv_connector":"SlowConnector","kv_connector_module_path":"cpu_platform.connector","kv_role":"kv_both"}',
]
ENVIRONMENT = {
    # Without these it looks for the network.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # For /collective_rpc, which injects the faults.
    "VLLM_SERVER_DEV_MODE": "1",
}
# Forked processes do not each import vLLM again.
FORKED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
# Four rows and about 1,000 tokens of cache, so that a few requests fill either.
FLAGS = [
    "--host",
    "127.0.0.1",
    "--served-model-name",
    "smol",
    "--dtype",
    "float32",
    "--max-num-seqs",
    "4",
    "--max-model-len",
    "1024",
    "--max-num-batched-tokens",
    "1024",
    "--block-size",
    "32",
    "--num-gpu-blocks-override",
    "34",
    "--kv-cache-memory-bytes",
    "100000000",
    "--kernel-config",
    '{"enable_jit_warmup":false}',
]


@dataclass
class Vllm:
    url: str
    log: Path
    process: subprocess.Popen[bytes]

    def open(self, path: str, body: object = None, request_id: str | None = None, replica: int | None = None) -> Any:
        headers = {"Content-Type": "application/json"} | ({"X-Request-Id": request_id} if request_id else {})
        if replica is not None:
            headers["X-data-parallel-rank"] = str(replica)
        data = None if body is None else json.dumps(body).encode()
        return direct.open(urllib.request.Request(self.url + path, data, headers), timeout=TIMEOUT_SECONDS)

    def post(self, path: str, body: dict[str, Any], request_id: str | None = None, replica: int | None = None) -> Any:
        with self.open(path, {"temperature": 0} | body, request_id, replica) as response:
            return json.load(response)

    def complete(
        self,
        prompt: Sequence[int],
        tokens: int,
        request_id: str | None = None,
        replica: int | None = None,
        **options: Any,
    ) -> Any:
        body = {"prompt": list(prompt), "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
        return self.post("/v1/completions", body | options, request_id, replica)

    def stream(self, tokens: int, request_id: str) -> Any:
        """A response that has given its first token."""
        body = {"prompt": [5, 6, 7], "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
        response = self.open("/v1/completions", body, request_id)
        response.readline()
        return response

    def metric(self, name: str, **labels: object) -> float:
        with self.open("/metrics") as response:
            return total(response.read().decode(), f"vllm:{name}", **labels)

    @contextmanager
    def delayed_mlp(self, rank: int, seconds: float) -> Iterator[None]:
        self.open("/collective_rpc", {"method": "delay_mlp", "args": [str(rank), str(seconds)]}).close()
        try:
            yield
        finally:
            self.open("/collective_rpc", {"method": "delay_mlp", "args": [str(rank), "0"]}).close()

    def arm_fault(
        self, process: Process, kind: Literal["gc", "sleep"], seconds: float, place: Literal["step", "masks"] = "step"
    ) -> None:
        """The scheduler or each worker collects garbage or sleeps for this long, in its next step or its next masks."""
        self.open("/collective_rpc", {"method": f"arm_{process}_fault", "args": [kind, str(seconds), place]}).close()

    def pid(self, process: Process | Literal["frontend"]) -> int:
        """With the `uni` executor, which is the default for one rank, the worker is in the engine's process."""
        if process == "frontend":
            return self.process.pid
        log = self.log.read_text()
        engines = re.findall(r"\(EngineCore\w* pid=(\d+)\)", log)
        workers = re.findall(r"\(Worker\w* pid=(\d+)\)", log)
        return int((workers if process == "worker" and workers else engines)[0])

    def is_ready(self) -> bool:
        with suppress(OSError), self.open("/health"):
            return True
        return False


def tiny_model(folder: Path, name: str = "llama") -> Path:
    """A model of a few layers and 512 tokens. It is copied, since vLLM would load its references as weights."""
    model = shutil.copytree(FIXTURES / name, folder / f"tiny-{name}", ignore=shutil.ignore_patterns("reference.*"))
    for tokenizer in (FIXTURES / "llama").glob("tokenizer*"):
        shutil.copy(tokenizer, model)
    return model


@contextmanager
def serving(
    log: Path,
    address: str,
    flags: Sequence[str],
    env: dict[str, str],
    ranks: int = 2,
    model: Path | None = None,
    launcher: Sequence[str] = (),
) -> Iterator[Vllm]:
    port = free_port()
    command = [*launcher, "vllm", "serve", str(model or os.environ["STEPWATCH_VLLM_MODEL"]), "--port", str(port)]
    command += ["--tensor-parallel-size", str(ranks), *FLAGS, *flags]
    env = os.environ | ENVIRONMENT | env | {"STEPWATCH_ADDR": address}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        vllm = Vllm(f"http://127.0.0.1:{port}", log, process)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not vllm.is_ready():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(0.5)
        yield vllm
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
