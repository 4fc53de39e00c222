"""A small engine in four Python processes, which reports with the client: a frontend, a scheduler and two ranks.

Its work is real arithmetic that gives no useful tokens. It takes the faults of `tests/vllm`, by the same calls.
"""

import asyncio
import gc
import json
import multiprocessing
import os
import re
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Barrier
from typing import Any, Literal

import stepwatch

from .watched import Engine

RANKS = 2
MAX_BATCH = 4
BLOCK_TOKENS = 32
CACHED_BLOCKS = 34
# Iterations of an empty loop, in each of a step's four phases.
PHASE_WORK = 60_000
TOKEN_WORK = 3_000
COMPILE_SECONDS = 1.5


def repeat(seconds: float, work: Callable[[], object]) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        work()


def sleep(seconds: float) -> None:
    time.sleep(seconds)


def hold_gil(seconds: float) -> None:
    """Makes one call that keeps the GIL for about this long, as the encoding of a large JSON document does."""
    started = time.thread_time()
    sum(range(1_000_000))
    count = round(1_000_000 * seconds / (time.thread_time() - started))
    sum(range(count))
    time.sleep(1)


class Faults:
    """What one process has been asked to do wrong."""

    def __init__(self) -> None:
        self.armed: tuple[str, float] | None = None
        self.delays = {"delay_mlp": 0.0, "delay_start": 0.0}
        self._heap: list[list[int]] = [[] for _ in range(300_000)]
        gc.freeze()

    def take(self, method: str, arguments: list[str]) -> None:
        if method in self.delays:
            self.delays[method] = float(arguments[1])
        else:
            self.armed = (arguments[0], float(arguments[1]))

    def happen(self) -> None:
        kind, seconds = self.armed or ("", 0)
        self.armed = None
        if kind == "sleep":
            sleep(seconds)
        elif kind == "gil":
            threading.Thread(target=hold_gil, args=(seconds,)).start()
        elif kind == "gc":
            gc.unfreeze()
            repeat(seconds, gc.collect)
            gc.freeze()


def run_rank(number: int, scheduler: Connection, all_reduce: Barrier) -> None:
    faults = Faults()
    rank = stepwatch.Rank(number, RANKS)
    rank.connect()
    while True:
        match scheduler.recv():
            case ("rpc", method, arguments):
                faults.take(method, arguments)
            case ("step", step, tokens, needs_compile):
                time.sleep(faults.delays["delay_start"])
                rank.begin(step)
                faults.happen()
                if needs_compile:
                    with rank.stall("compile"):
                        repeat(COMPILE_SECONDS, lambda: compile("x = 1\n" * 1000, "kernel", "exec"))
                for phase in ("full_attn", "mlp") * 2:
                    rank.enter(phase)
                    for _ in range(PHASE_WORK + TOKEN_WORK * tokens):
                        pass
                    if phase == "mlp":
                        time.sleep(faults.delays["delay_mlp"] / 2)
                    rank.enter("nccl")
                    all_reduce.wait()
                rank.end()
                scheduler.send(None)


@dataclass
class Request:
    key: str
    body: dict[str, Any]
    ready: threading.Event = field(default_factory=threading.Event)
    output_tokens: int = 0


class Scheduler:
    def __init__(self, frontend: Connection, ranks: list[Connection]) -> None:
        self.frontend = frontend
        self.ranks = ranks
        self.faults = Faults()
        self.loop = stepwatch.Loop(RANKS, model="toy", software="toy", settings={"max-num-seqs": MAX_BATCH})
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.cache: OrderedDict[int, None] = OrderedDict()
        self.steps = 0

    def run(self) -> None:
        self.loop.connect()
        while True:
            was_busy = bool(self.running)
            while self.frontend.poll(0 if self.running else 0.005):
                self.receive(*self.frontend.recv())
            admitted = [request for request in self.waiting if request.ready.is_set()][: MAX_BATCH - len(self.running)]
            if admitted or self.running:
                self.step(admitted, was_busy)

    def receive(self, kind: str, name: str, content: Any) -> None:
        if kind == "request":
            self.waiting.append(Request(name, content))
            self.prepare(self.waiting[-1])
        elif name == "arm_engine_fault":
            self.faults.take(name, content)
        else:
            self.ranks[-1].send(("rpc", name, content))

    def prepare(self, request: Request) -> None:
        def in_background(part: Literal["grammar", "kv_transfer"], work: Callable[[], object]) -> None:
            def run() -> None:
                work()
                self.loop.unblocked(request.key)
                request.ready.set()

            self.loop.blocked(request.key, part)
            threading.Thread(target=run).start()

        if "structured_outputs" in request.body:
            in_background("grammar", lambda: repeat(COMPILE_SECONDS, lambda: re.compile(os.urandom(500).hex())))
        elif transfer := request.body.get("kv_transfer_params"):
            in_background("kv_transfer", lambda: time.sleep(transfer["seconds"]))
        else:
            request.ready.set()

    def admit(self, request: Request) -> int:
        """Gives how many tokens are to be prefilled."""
        prompt = request.body["prompt"]
        blocks = [hash(tuple(prompt[:end])) for end in range(BLOCK_TOKENS, len(prompt), BLOCK_TOKENS)]
        cached = BLOCK_TOKENS * next(
            (index for index, block in enumerate(blocks) if block not in self.cache), len(blocks)
        )
        for block in reversed(blocks):
            self.cache[block] = None
            self.cache.move_to_end(block)
        while len(self.cache) > CACHED_BLOCKS:
            self.cache.popitem(last=False)
        self.loop.admitted(request.key, len(prompt), cached_tokens=cached, token_ids=prompt, block_size=BLOCK_TOKENS)
        self.waiting.remove(request)
        return len(prompt) - max(cached, int(request.body.get("kv_transfer_params", {}).get("tokens", 0)))

    def step(self, admitted: list[Request], was_busy: bool) -> None:
        decode = [request.key for request in self.running]
        tokens = len(decode) + sum(self.admit(request) for request in admitted)
        self.running += admitted
        self.steps += 1
        self.loop.begin(
            self.steps,
            "decode" if not admitted else "mixed" if decode else "prefill",
            len(self.running),
            tokens,
            prefill=[request.key for request in admitted],
            decode=decode,
            decode_rows=len(decode),
            waiting="queued_batch" if len(self.running) == MAX_BATCH else None,
            busy=was_busy,
        )
        self.faults.happen()
        self.loop.dispatched()
        for rank in self.ranks:
            rank.send(("step", self.steps, tokens, any("logprobs" in request.body for request in admitted)))
        unanswered = list(self.ranks)
        while unanswered:
            answered = wait(unanswered)
            for rank in [rank for rank in unanswered if rank in answered]:
                rank.recv()
                unanswered.remove(rank)
        self.loop.replied()
        for request in self.running:
            request.output_tokens += 1
        outputs = [(request.key, request.output_tokens == request.body["max_tokens"]) for request in self.running]
        self.running = [request for request, (_, is_last) in zip(self.running, outputs, strict=True) if not is_last]
        self.loop.end()
        self.frontend.send(outputs)
        self.loop.load(len(self.running), len(self.waiting))


def run_scheduler(frontend: Connection, ranks: list[Connection]) -> None:
    # A rank has died, and the engine cannot go on.
    with suppress(EOFError, ConnectionError):
        Scheduler(frontend, ranks).run()


async def serve(listener: socket.socket, scheduler: Connection) -> None:
    frontend = stepwatch.Frontend()
    endings: dict[str, asyncio.Future[str]] = {}

    def take_outputs() -> None:
        try:
            outputs = scheduler.recv()
        except EOFError:
            asyncio.get_running_loop().remove_reader(scheduler)
            for ending in endings.values():
                ending.set_result("error")
            return
        frontend.tokens([key for key, _ in outputs])
        for key in [key for key, is_last in outputs if is_last]:
            endings.pop(key).set_result("length")

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        headers = dict(line.split(": ", 1) for line in head.splitlines()[1:-1])
        body = json.loads(await reader.readexactly(int(headers["content-length"])))
        if "method" in body:
            scheduler.send(("rpc", body["method"], body["args"]))
        else:
            key = os.urandom(8).hex()
            frontend.arrived(key, id=headers["x-request-id"], prompt_tokens=len(body["prompt"]))
            ending = endings[key] = asyncio.get_running_loop().create_future()
            scheduler.send(("request", key, body))
            frontend.ended(key, "length" if await ending == "length" else "error")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        writer.close()

    asyncio.get_running_loop().add_reader(scheduler, take_outputs)
    await (await asyncio.start_server(answer, sock=listener)).serve_forever()


def run_frontend(listener: socket.socket, scheduler: Connection) -> None:
    asyncio.run(serve(listener, scheduler))


@contextmanager
def serving() -> Iterator[Engine]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    os.environ["STEPWATCH_ADDR"] = address
    context = multiprocessing.get_context("spawn")
    listener = socket.create_server(("127.0.0.1", 0))
    to_scheduler, to_frontend = context.Pipe()
    to_ranks, of_ranks = zip(*(context.Pipe() for _ in range(RANKS)), strict=True)
    all_reduce = context.Barrier(RANKS)
    processes = {
        "frontend": context.Process(target=run_frontend, args=(listener, to_scheduler)),
        "scheduler": context.Process(target=run_scheduler, args=(to_frontend, list(to_ranks))),
    }
    for number, connection in enumerate(of_ranks):
        processes[f"rank {number}"] = context.Process(target=run_rank, args=(number, connection, all_reduce))
    with listener, ExitStack() as running:
        for process in processes.values():
            process.start()
            running.callback(process.kill)
        # A process sees another's death only once no one else holds that end of their pipe.
        for connection in (to_scheduler, to_frontend, *to_ranks, *of_ranks):
            connection.close()
        yield Engine(listener.getsockname()[1], address, {name: each.pid or 0 for name, each in processes.items()})
