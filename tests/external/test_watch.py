"""`stepwatch watch` and the Python client, with a process for the loop and for each rank."""

import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pytest
import yaml
from watcher import Watcher, eventually, watching

from engine import DELAY_SECONDS, STEPS

ENGINE = Path(__file__).with_name("engine.py")
SIDECAR = Path(__file__).parents[2] / "deploy/vllm-sidecar.yaml"
FLAGS = ["--slo", "tpot<50ms@99%", "--step-timeout", "2s"]


@dataclass
class Engine:
    loop: subprocess.Popen[str]
    ranks: list[subprocess.Popen[str]]
    log: Path

    def submit(self, request: str) -> None:
        print(request, file=self.loop.stdin, flush=True)

    def answer(self, request: str) -> None:
        self.submit(request)
        assert self.loop.stdout.readline().strip() == request, self.log.read_text()

    def stop(self) -> None:
        self.loop.stdin.close()
        assert [process.wait(60) for process in (self.loop, *self.ranks)] == [0, 0, 0]

    def kill(self) -> None:
        for process in (self.loop, *self.ranks):
            process.kill()
            process.wait()


Start = Callable[..., Engine]


@pytest.fixture
def start() -> Iterator[Start]:
    """`start(address, fault=…, **variables)` gives an engine, whose rank 1 has the fault.

    `hosts` has a command prefix for the loop and for each rank.
    """
    with ExitStack() as stack:

        def start_engine(
            address: str, fault: Sequence[str] = (), hosts: Sequence[list[str]] = ([], [], []), **variables: str
        ) -> Engine:
            # A socket's path must be short.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            log = stack.enter_context((folder / "log").open("a"))

            def spawn(prefix: list[str], *arguments: str) -> subprocess.Popen[str]:
                env = {"PATH": os.environ["PATH"], "STEPWATCH_ADDR": address, "ENGINE_SOCKET": str(folder / "socket")}
                command = [*prefix, sys.executable, ENGINE, *arguments]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                process = stack.enter_context(subprocess.Popen(command, env=env | variables, text=True, **pipes))
                stack.callback(process.kill)
                return process

            loop = spawn(hosts[0], "loop")
            assert loop.stdout.readline() == "listening\n"
            return Engine(loop, [spawn(hosts[1], "0"), spawn(hosts[2], "1", *fault)], folder / "log")

        yield start_engine


@pytest.fixture
def watcher(tmp_path: Path) -> Iterator[Watcher]:
    with watching(tmp_path / "watcher.log", FLAGS) as started:
        yield started


def assert_rank_1_is_blamed(watcher: Watcher, request: str) -> None:
    record = watcher.ended_request(request)
    assert (record["cause"], record["rank"], record["phase"]) == ("slow_rank", 1, "mlp")
    assert len(watcher.steps(at_least=STEPS)) == STEPS
    assert watcher.metric("rank_blame_seconds_total", rank=1) == pytest.approx(STEPS * DELAY_SECONDS, rel=0.5)
    eventually(lambda: watcher.metric("rank_speed_ratio", rank=1) < 0.75)
    assert watcher.metric("rank_speed_ratio", rank=0) == 1


def test_a_slow_rank_is_named_with_its_phase(watcher: Watcher, start: Start) -> None:
    start(watcher.address, ["slow"]).answer("slowed")
    assert_rank_1_is_blamed(watcher, "slowed")
    assert watcher.metric("generated_tokens_total") == STEPS
    assert watcher.metric("timing_dropped_total") == 0


def subnet(host: int) -> str:
    """From the range that is set aside for benchmarks, so that no real network is hidden."""
    return f"198.18.{(3 * os.getpid() + host) % 256}"


@pytest.fixture
def hosts() -> Iterator[list[list[str]]]:
    """The command prefixes of three hosts: network namespaces linked to this one, with clocks days apart."""
    if subprocess.run(["unshare", "--net", "--time", "true"], check=False).returncode:
        pytest.skip("network and time namespaces need root")

    def ip(arguments: str) -> None:
        subprocess.run(["ip", *arguments.split()], check=True)

    with ExitStack() as stack:
        prefixes = []
        for host in range(3):
            name = f"sw{os.getpid()}-{host}"
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"link add {name} type veth peer name eth0 netns {name}")
            ip(f"address add {subnet(host)}.1/30 dev {name}")
            ip(f"link set {name} up")
            ip(f"-n {name} address add {subnet(host)}.2/30 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} route add default via {subnet(host)}.1")
            clock = ["unshare", "--time", "--monotonic", str(500_000 * (host + 1)), "--fork", "--kill-child"]
            prefixes.append(["ip", "netns", "exec", name, *clock])
        yield prefixes


def test_other_hosts_need_the_key_and_no_common_clock(hosts: list[list[str]], start: Start, tmp_path: Path) -> None:
    with watching(tmp_path / "watcher.log", FLAGS, listen=f"{subnet(0)}.1:0", key="secret") as watcher:
        for key in ("", "wrong"):
            stranger = start(watcher.address, hosts=hosts, STEPWATCH_API_KEY=key)
            stranger.answer("refused")
            stranger.stop()
            assert len(re.findall("refused this .*key", stranger.log.read_text())) == 3
        assert watcher.steps() == []

        start(watcher.address, ["slow"], hosts, STEPWATCH_API_KEY="secret").answer("far")
        assert_rank_1_is_blamed(watcher, "far")
        arrived = datetime.fromisoformat(watcher.ended_request("far")["arrived"])
        assert abs(arrived.timestamp() - time.time()) < 600
        watcher.wait_for_health(200)


def test_the_watcher_survives_an_engines_restart(watcher: Watcher, start: Start) -> None:
    first = start(watcher.address)
    first.answer("before")
    watcher.steps(at_least=STEPS)
    first.kill()
    watcher.wait_for_health(503, "has died")

    second = start(watcher.address)
    second.answer("after")
    assert [step["step"] for step in watcher.steps(at_least=2 * STEPS)] == 2 * list(range(STEPS))
    assert [watcher.ended_request(name)["output_tokens"] for name in ("before", "after")] == [STEPS, STEPS]
    watcher.wait_for_health(200)
    second.stop()
    watcher.wait_for_health(503, "has stopped")


def test_an_engine_survives_the_watchers_restart(watcher: Watcher, start: Start, tmp_path: Path) -> None:
    engine = start(watcher.address)
    engine.answer("before")
    watcher.kill()
    engine.answer("unwatched")
    with watching(tmp_path / "successor.log", FLAGS, listen=watcher.address) as successor:
        successor.wait_for_health(200)
        engine.answer("after")
        assert successor.ended_request("after")["output_tokens"] == STEPS
        eventually(successor.steps, lambda steps: steps and steps[-1]["step"] == 3 * STEPS - 1)


def test_a_hung_rank_is_named_with_its_phase(watcher: Watcher, start: Start) -> None:
    start(watcher.address, ["hang"]).submit("hung")
    watcher.wait_for_health(503, "rank 1 is stuck in mlp")
    assert watcher.get("/live")[0] == 200


def test_a_stopped_rank_is_named_until_it_goes_on_and_a_killed_one_for_good(watcher: Watcher, start: Start) -> None:
    engine = start(watcher.address)
    engine.answer("healthy")
    watcher.wait_for_health(200)
    engine.ranks[0].send_signal(signal.SIGSTOP)
    engine.submit("held")
    watcher.wait_for_health(503, "rank 0 has stopped answering")
    engine.ranks[0].send_signal(signal.SIGCONT)
    assert watcher.ended_request("held")["output_tokens"] == STEPS
    watcher.wait_for_health(200)
    engine.ranks[1].kill()
    watcher.wait_for_health(503, "rank 1 has died")


def test_two_engines_with_ids_are_kept_apart(watcher: Watcher, start: Start) -> None:
    names = ["first", "second"]
    for name in names:
        start(watcher.address, STEPWATCH_ENGINE=name).answer(f"to-{name}")
    assert [watcher.ended_request(f"to-{name}")["engine"] for name in names] == names
    steps = watcher.steps(at_least=2 * STEPS)
    for name in names:
        assert [step["step"] for step in steps if step["engine"] == name] == list(range(STEPS))


def test_a_second_engine_with_no_id_is_refused_and_never_mixed_in(watcher: Watcher, start: Start) -> None:
    first = start(watcher.address, STEPWATCH_ENGINE="")
    first.answer("ours")
    watcher.steps(at_least=STEPS)

    second = start(watcher.address, ["slow"], STEPWATCH_ENGINE="")
    first.submit("beside")
    second.answer("theirs")
    eventually(lambda: second.log.read_text().count("another engine") == 3)
    watcher.ended_request("beside")
    steps = watcher.steps(at_least=2 * STEPS)
    assert [step["step"] for step in steps] == list(range(2 * STEPS))
    assert statistics.median(step["profile"]["mlp_ns"] for step in steps[STEPS:]) < DELAY_SECONDS * 1e9
    assert watcher.json("/debug/requests/theirs") is None
    assert first.log.read_text() == ""


def test_the_sidecar_starts_with_its_arguments_and_its_probes_need_no_engine(tmp_path: Path) -> None:
    deployment = next(yaml.safe_load_all(SIDECAR.read_text()))
    (sidecar,) = deployment["spec"]["template"]["spec"]["initContainers"]
    # The test has its own ports and folder.
    flags = [flag for flag in sidecar["args"][1:] if not flag.startswith(("--listen=", "--port="))]
    flags = [flag.replace("=/record", f"={tmp_path}/record") for flag in flags]
    probes = [probe["httpGet"]["path"] for name, probe in sidecar.items() if name.endswith("Probe")]
    with watching(tmp_path / "watcher.log", flags, key="secret") as watcher:
        watcher.key = None
        assert [watcher.get(path)[0] for path in probes] == [200]
        assert watcher.get("/health")[0] == 503
