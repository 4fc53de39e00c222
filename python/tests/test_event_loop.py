import asyncio
import ctypes
import time
from collections.abc import Callable

import pytest
from fake_watcher import FakeWatcher
from stepwatch import Frontend


def long_stalls(watcher: FakeWatcher) -> list[dict[str, int]]:
    """A busy machine causes short ones of its own."""
    return [stall for stall in watcher.stalls("event_loop") if stall["ns"] > 0.25e9]


def render_template() -> None:
    time.sleep(0.6)


def hold_the_gil() -> None:
    ctypes.PyDLL(None).usleep(600_000)


@pytest.mark.parametrize("block", [render_template, hold_the_gil])
@pytest.mark.parametrize("made_on_the_loop", [True, False])
def test_a_blocked_loop_is_a_stall(watcher: FakeWatcher, block: Callable[[], None], made_on_the_loop: bool) -> None:
    frontend = None if made_on_the_loop else Frontend()

    async def serve() -> tuple[int, int]:
        if frontend is None:
            Frontend()
        else:
            frontend.arrived("a")
        await asyncio.sleep(0.1)
        started = time.monotonic_ns()
        block()
        ended = time.monotonic_ns()
        await asyncio.sleep(0.05)
        return started, ended

    started, ended = asyncio.run(serve())
    watcher.wait_for_batches()
    (stall,) = long_stalls(watcher)
    assert stall["at"] <= started + 0.025e9 and stall["at"] + stall["ns"] >= ended
    assert "blocked_ns" not in watcher.received("alive")[-1]
    if block is render_template:
        assert max(alive.get("blocked_ns", 0) for alive in watcher.received("alive")) > 0.3e9
        assert any(stack["frames"][0].endswith(" render_template") for stack in watcher.received("stack"))


def test_a_loop_that_its_owner_does_not_run_is_not_blocked(watcher: FakeWatcher) -> None:
    frontend = Frontend()

    async def serve() -> None:
        frontend.arrived("a")
        await asyncio.sleep(0.05)

    loop = asyncio.new_event_loop()
    loop.run_until_complete(serve())
    time.sleep(0.5)
    loop.run_until_complete(asyncio.sleep(0.05))
    loop.close()
    frontend.close()
    assert not long_stalls(watcher)
    assert all(alive.get("blocked_ns", 0) < 0.25e9 for alive in watcher.received("alive"))
