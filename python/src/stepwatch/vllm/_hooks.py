"""Watching vLLM's methods, so that no change in them and no error of ours reaches vLLM."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from .._environment import warn_once
from .._stalls import thread_timer

_Result = TypeVar("_Result")
Hook = Callable[..., object]


class Instrument:
    """The hooks behind one measurement. Their first failure turns them all off, with one warning."""

    def __init__(self, name: str, on_failure: Callable[[], None] | None = None) -> None:
        self._name = name
        self._on_failure = on_failure
        self.works = True

    def run(self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result | None:
        if not self.works:
            return None
        try:
            return function(*args, **kwargs)
        except Exception as error:  # noqa: BLE001 - vLLM's internals change with each release
            self.works = False
            warn_once(f"with this vLLM, {self._name} will be left out: {error!r}", topic=self._name)
            if self._on_failure is not None:
                self._on_failure()
            return None

    def find(self, path: str) -> Any:
        """What `module:name` names, or None."""
        module, name = path.split(":")
        return self.run(lambda: getattr(importlib.import_module(module), name))

    def watch(
        self,
        owner: object,
        method: str,
        *,
        before: Hook | None = None,
        after: Hook | None = None,
        failed: Hook | None = None,
        unless: Callable[[], bool] | None = None,
    ) -> None:
        """Wraps a method of a class or an object.

        Each hook gets the call's arguments; `after` gets its result first, and `failed` its exception. None of
        them runs while `unless()` holds.
        """
        original = self.run(getattr, owner, method)
        if original is None:
            return

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if unless is not None and unless():
                return original(*args, **kwargs)
            if before is not None:
                self.run(before, *args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except Exception as error:
                if failed is not None:
                    self.run(failed, error, *args, **kwargs)
                raise
            if after is not None:
                self.run(after, result, *args, **kwargs)
            return result

        self.run(setattr, owner, method, watched)

    def time(self, owner: object, method: str, kind: str) -> None:
        """Reports each long call of a method as a stall of this kind."""

        def enter(*_: Any, **__: Any) -> None:
            thread_timer.enter(kind)

        def leave(*_: Any, **__: Any) -> None:
            thread_timer.leave(kind)

        self.watch(owner, method, before=enter, after=leave, failed=leave)
