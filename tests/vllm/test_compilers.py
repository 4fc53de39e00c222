"""The hooks on compilers, against the real libraries that come with vLLM."""

import importlib
import importlib.util
from pathlib import Path
from types import SimpleNamespace

import pytest
import stepwatch
import triton
import triton.language as tl
from fake_watcher import FakeWatcher, wait_until
from stepwatch._compiles import COMPILERS, Compiler, hook_imported
from triton.backends.compiler import GPUTarget


@pytest.mark.parametrize("compiler", COMPILERS, ids=lambda compiler: compiler.module)
def test_each_method_is_there_to_be_hooked(compiler: Compiler) -> None:
    if importlib.util.find_spec(compiler.module.split(".")[0]) is None:
        pytest.skip("this vLLM does not bring it")
    owner = getattr(importlib.import_module(compiler.module), compiler.class_name)
    hook_imported()
    for method in (compiler.first, compiler.last or compiler.first):
        assert getattr(owner, method).__code__.co_filename == stepwatch._compiles.__file__


@triton.jit
def fill(pointer, VALUE: tl.constexpr):
    tl.store(pointer, VALUE)


def test_tritons_first_compile_of_a_kernel_is_a_stall(
    watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    # Compiling needs no device, only the name of one.
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with stepwatch.Rank() as rank:
        for step in range(2):
            rank.begin(step)
            fill.warmup(triton.MockTensor(tl.int32), VALUE=1, grid=(1,))
            rank.end()
    wait_until(lambda: watcher.received("bye"))
    assert len(watcher.stalls("compile")) == 1
