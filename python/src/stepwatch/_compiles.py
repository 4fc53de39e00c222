"""Times compiles, autotuning and graph capture, in the libraries that the engine has imported."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ._stalls import thread_timer


class Compiler(NamedTuple):
    """A compile lasts from the call of the method `first` to the return of `last`, which by default is the same."""

    module: str
    class_name: str
    first: str
    last: str | None = None


# None of these methods runs when a kernel that is ready is launched.
COMPILERS = (
    # Dynamo's lists of callbacks are emptied by `torch.compiler.reset`, so the methods that run them are wrapped.
    Compiler("torch._dynamo.callback", "CompilationCallbackHandler", "run_start_callbacks", "run_end_callbacks"),
    Compiler("torch._inductor.runtime.triton_heuristics", "CachingAutotuner", "autotune_to_one_config"),
    Compiler("torch.cuda.graphs", "CUDAGraph", "capture_begin", "capture_end"),
    Compiler("triton.runtime.jit", "JITFunction", "_do_compile"),
    Compiler("triton.runtime.autotuner", "Autotuner", "_bench"),
    Compiler("cutlass.base_dsl.compiler", "CompileCallable", "__call__"),
    Compiler("flashinfer.jit.core", "JitSpec", "build_and_load"),
    Compiler("flydsl.compiler.jit_function", "MlirCompiler", "compile"),
    Compiler("tilelang.jit", "JITImpl", "compile"),
    Compiler("tilelang.jit.kernel", "JITKernel", "__init__"),
)

_unhooked = dict.fromkeys(COMPILERS, True)


def hook_imported() -> None:
    """Hooks the compilers that have been imported since the last call. It imports nothing."""
    for compiler in list(_unhooked):
        # The module's own dictionary is read, since asking a lazy module for an attribute would import more.
        owner = getattr(sys.modules.get(compiler.module), "__dict__", {}).get(compiler.class_name)
        # Several senders may get here at once, and only one of them pops the entry.
        if owner is not None and _unhooked.pop(compiler, False):
            _hook(owner, compiler.first, compiler.last)


def _hook(owner: type, first: str, last: str | None) -> None:
    if not hasattr(owner, first) or not hasattr(owner, last or first):
        return
    if last is not None:
        _wrap(owner, last, enters=False, leaves=True)
    _wrap(owner, first, enters=True, leaves=last is None)


def _wrap(owner: type, name: str, *, enters: bool, leaves: bool) -> None:
    method = inspect.getattr_static(owner, name)
    if isinstance(method, (classmethod, staticmethod)):
        setattr(owner, name, type(method)(_timed(method.__func__, enters, leaves)))
    elif inspect.isfunction(method):
        setattr(owner, name, _timed(method, enters, leaves))


def _timed(function: Callable[..., Any], enters: bool, leaves: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if enters:
            thread_timer.enter("compile")
        try:
            result = function(*args, **kwargs)
        except BaseException:
            thread_timer.leave("compile")
            raise
        if leaves:
            thread_timer.leave("compile")
        return result

    return timed
