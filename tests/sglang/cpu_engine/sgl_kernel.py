"""Stands in for SGLang's compiled kernels, which it imports on a CPU and does not call with these tests' flags."""

from collections.abc import Callable
from typing import NoReturn


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"the kernel {name} is not built for the CPU")

    return missing
