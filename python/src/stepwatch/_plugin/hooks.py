"""Watching an engine's methods, so that no change in them and no error of ours reaches the engine."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from .._environment import warn_once
from .._stalls import thread_timer

_Result = TypeVar("_Result")
Hook = Callable[..., object]


class Instrument:
    """The hooks behind one measurement. Their first failure turns them all off, with one warning.

    Each plugin has a subclass, which sets `SOFTWARE`.
    """

    SOFTWARE: ClassVar[str] = "engine"

    def __init__(self, name: str, on_failure: Callable[[], None] | None = None) -> None:
        self._name = name
        self._on_failure = on_failure
        self.works = True

    def run(self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result | None:
        if not self.works:
            return None
        try:
            return function(*args, **kwargs)
        except Exception as error:  # noqa: BLE001 - an engine's internals change with each release
            self._fail(error)
            return None

    def _fail(self, error: Exception) -> None:
        self.works = False
        warn_once(f"with this {self.SOFTWARE}, {self._name} will be left out: {error!r}", topic=self._name)
        if self._on_failure is not None:
            self._on_failure()

    def find(self, path: str) -> Any:
        """What `module` or `module:name` names, or None."""
        module_name, _, name = path.partition(":")
        module = self.run(importlib.import_module, module_name)
        return self.run(getattr, module, name) if name else module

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
        """Wraps a method of a class or an object, or a function of a module.

        Each hook gets the call's arguments; `after` gets its result first, and `failed` its exception. None of
        them runs while `unless()` holds.
        """
        original = self.run(getattr, owner, method)
        if original is None:
            return

        # This runs many times in each step, so it calls the hooks itself and not through `run`.
        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if unless is not None and unless():
                return original(*args, **kwargs)
            if before is not None and self.works:
                try:
                    before(*args, **kwargs)
                except Exception as error:  # noqa: BLE001 - as in `run`
                    self._fail(error)
            try:
                result = original(*args, **kwargs)
            except Exception as error:
                if failed is not None:
                    self.run(failed, error, *args, **kwargs)
                raise
            if after is not None and self.works:
                try:
                    after(result, *args, **kwargs)
                except Exception as error:  # noqa: BLE001 - as in `run`
                    self._fail(error)
            return result

        self.run(setattr, owner, method, watched)

    def time(self, owner: object, method: str, kind: str) -> None:
        """Reports each long call of a method as a stall of this kind."""

        def enter(*_: Any, **__: Any) -> None:
            thread_timer.enter(kind)

        def leave(*_: Any, **__: Any) -> None:
            thread_timer.leave(kind)

        self.watch(owner, method, before=enter, after=leave, failed=leave)
