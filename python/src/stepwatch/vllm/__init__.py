"""The vLLM plugin. vLLM calls `register` in each of its processes."""

from .. import _environment

_registered = False


def register() -> None:
    """Without an address, nothing of vLLM's is imported or changed."""
    global _registered
    if _registered or _environment.address() is None:
        return
    _registered = True

    from . import _engine, _frontend, _scheduler, _worker

    _engine.install()
    workers_report = _worker.install()
    _scheduler.install(workers_report)
    _frontend.install()
