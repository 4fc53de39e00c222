"""One process of a toy engine that reports with the Python client: `engine.py loop|0|1 [slow|hang]`.

The loop runs a request of 20 steps for each id that it reads, and prints the id when it is done. It reaches its ranks
through the Unix socket ENGINE_SOCKET, which crosses network namespaces, and stands in for their all-reduce.
"""

import os
import socket
import sys
import time

import stepwatch

RANKS = 2
STEPS = 20
PHASE_SECONDS = 0.004
DELAY_SECONDS = 0.06


def run_rank(number: int, fault: str | None) -> None:
    link = socket.socket(socket.AF_UNIX)
    link.connect(os.environ["ENGINE_SOCKET"])
    rank = stepwatch.Rank(rank=number, ranks=RANKS)
    rank.connect()
    while order := link.recv(4):
        rank.begin(int.from_bytes(order, "big"))
        for phase in ("full_attn", "mlp"):
            rank.enter(phase)
            time.sleep(PHASE_SECONDS)
            if phase == "mlp" and fault:
                time.sleep({"slow": DELAY_SECONDS, "hang": 600}[fault])
            rank.enter("nccl")
            link.send(b".")
            link.recv(1)
        rank.end()
        link.send(b".")


def receive_all(links: list[socket.socket]) -> None:
    for link in links:
        link.recv(1)


def send_all(links: list[socket.socket], data: bytes) -> None:
    for link in links:
        link.sendall(data)


def run_loop() -> None:
    listener = socket.create_server(os.environ["ENGINE_SOCKET"], family=socket.AF_UNIX)
    print("listening", flush=True)
    links = [listener.accept()[0] for _ in range(RANKS)]
    loop = stepwatch.Loop(ranks=RANKS, model="toy")
    loop.connect()
    for index, request in enumerate(map(str.strip, sys.stdin)):
        loop.arrived(request, prompt_tokens=1)
        loop.admitted(request, prompt_tokens=1)
        for step in range(index * STEPS, (index + 1) * STEPS):
            loop.begin(step, kind="decode", rows=1, tokens=1, decode=[request])
            loop.dispatched()
            send_all(links, step.to_bytes(4, "big"))
            for _collective in range(2):
                receive_all(links)
                send_all(links, b".")
            receive_all(links)
            loop.replied()
            loop.end()
            loop.tokens([request])
        loop.ended(request, "length")
        print(request, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "loop":
        run_loop()
    else:
        run_rank(int(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
