"""The SGLang plugin. SGLang calls `register` in each of its processes."""

import multiprocessing
import sys

from .. import _environment

_registered = False


def register() -> None:
    """Without an address, nothing of SGLang's is imported or changed."""
    global _registered
    if _registered or _environment.address() is None:
        return
    _registered = True

    from .._plugin.identity import draw_run
    from . import _frontend, _metadata, _scheduler

    draw_run()
    _metadata.install()
    # Each process that SGLang starts has imported its own part by now. Another part would cost it time and memory.
    if "sglang.srt.managers.scheduler" in sys.modules:
        _scheduler.install()
    if "sglang.srt.managers.tokenizer_manager" in sys.modules or multiprocessing.parent_process() is None:
        _frontend.install()
