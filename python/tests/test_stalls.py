"""Stalls that run as code: collections, compiles and an engine's own."""

import gc
import sys
import threading
import time
from types import ModuleType
from typing import Any

import pytest
from fake_watcher import FakeWatcher
from stepwatch import Loop, Rank, _compiles


def test_a_garbage_collection_is_reported_with_no_call_and_a_closed_reporter_stops_timing(watcher: FakeWatcher) -> None:
    callbacks = list(gc.callbacks)
    objects = [[number] for number in range(1_000_000)]
    with Loop(ranks=0) as loop:
        loop.connect()
        before = time.monotonic_ns()
        gc.collect()
        after = time.monotonic_ns()
        del objects
        (stall,) = watcher.wait_for_stalls("gc")
    assert before <= stall["at"] < stall["at"] + stall["ns"] <= after
    assert gc.callbacks == callbacks


def test_time_in_which_a_collections_thread_does_not_run_is_no_collection(watcher: FakeWatcher) -> None:
    def lose_the_gil(phase: str, _info: object) -> None:
        if phase == "start":
            time.sleep(0.3)

    gc.collect()
    with Loop(ranks=0) as loop:
        loop.connect()
        gc.callbacks.append(lose_the_gil)
        gc.collect(0)
        gc.callbacks.remove(lose_the_gil)
        watcher.wait_for_batches()
    assert all(stall["ns"] < 0.3e9 for stall in watcher.stalls("gc"))


def test_a_stall_goes_to_each_reporter_of_its_thread_before_the_step_and_the_innermost_has_the_time(
    watcher: FakeWatcher,
) -> None:
    with Loop() as loop, Rank() as rank:
        loop.begin(0)
        rank.begin(0)
        with rank.stall("grammar"):
            time.sleep(0.01)
            with rank.stall("compile"), rank.stall("compile"):
                time.sleep(0.03)
        rank.end()
        loop.end()
    for role in ("loop", "rank"):
        grammar = watcher.stalls("grammar", role)[0]
        (compiling,) = watcher.stalls("compile", role)
        assert grammar["ns"] >= 0.01e9 and compiling["ns"] >= 0.03e9
        assert grammar["at"] + grammar["ns"] == compiling["at"]
    for messages in watcher.connections:
        names = [name if name != "stall" else fields["kind"] for each in messages for name, fields in each.items()]
        assert names.index("compile") < names.index("step" if "step" in names else "spans")


def test_a_bad_kind_is_not_sent_and_the_bodys_error_is_the_engines(watcher: FakeWatcher) -> None:
    wrong: Any = "paused"
    with Loop() as loop:
        with loop.stall(wrong):
            time.sleep(0.01)
        with pytest.raises(KeyError), loop.stall("grammar"):
            time.sleep(0.01)
            raise KeyError
    assert len(watcher.stalls("grammar")) == 1 and not watcher.stalls("paused")


def test_a_compiler_that_is_imported_later_is_timed_only_on_the_working_thread(
    watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch
) -> None:
    class MlirCompiler:
        @classmethod
        def compile(cls, seconds: float) -> type:
            time.sleep(seconds)
            return cls

    class CUDAGraph:
        def capture_begin(self, fails: bool = False) -> None:
            if fails:
                raise RuntimeError

        def capture_end(self) -> None:
            pass

    # Where PyTorch is installed, an earlier test may have imported it, and it would be hooked in place of the stand-in.
    monkeypatch.delitem(sys.modules, "torch.cuda.graphs", raising=False)
    monkeypatch.setattr(_compiles, "_unhooked", dict.fromkeys(_compiles.COMPILERS, True))
    with Rank() as rank:
        rank.begin(0)
        for name, owner in {"flydsl.compiler.jit_function": MlirCompiler, "torch.cuda.graphs": CUDAGraph}.items():
            module = ModuleType(name)
            setattr(module, owner.__name__, owner)
            monkeypatch.setitem(sys.modules, name, module)
        watcher.wait_for_batches()

        background = threading.Thread(target=MlirCompiler.compile, args=[0.02])
        background.start()
        background.join()
        graph = CUDAGraph()
        with pytest.raises(RuntimeError):
            graph.capture_begin(fails=True)
        assert MlirCompiler.compile(0.02) is MlirCompiler
        graph.capture_begin()
        time.sleep(0.04)
        graph.capture_end()
    compiling, capturing = watcher.stalls("compile")
    assert compiling["ns"] >= 0.02e9 and capturing["ns"] >= 0.04e9
