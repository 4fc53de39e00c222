"""The parameters of everything that the plugin hooks, against those that it was written for.

If a new release changes one, check the hook against vLLM's source, and then run this with UPDATE_SIGNATURES=1.
"""

import ast
import importlib
import inspect
import os
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest
import stepwatch.vllm
from stand_ins import bare, gpu_worker
from stepwatch import Loop, Rank
from stepwatch._plugin.marks import RankMarks
from stepwatch.vllm import _engine, _frontend, _model, _scheduler, _waits, _worker

SIGNATURES = Path(__file__).with_name("signatures.txt")
PLUGIN = Path(stepwatch.vllm.__file__).parent


def attach_everything(monkeypatch: pytest.MonkeyPatch) -> None:
    _engine.install()
    _scheduler.install(_worker.install())
    _frontend.install()

    worker = gpu_worker(monkeypatch)
    wrapper = bare("vllm.v1.worker.worker_base:WorkerWrapperBase", worker=worker)
    _worker._initialised(None, wrapper)
    marks = RankMarks(Rank(), is_compiling=lambda: False)
    _worker.WorkerWatch(worker, marks, None).attach()
    _model.attach(worker, marks)
    _model._watch_layers(worker.vllm_config, worker.get_model(), marks, _engine.Instrument("layers"), in_python=True)

    scheduler = bare(
        "vllm.v1.core.sched.scheduler:Scheduler",
        get_request_counts=lambda: (0, 0),
        kv_cache_manager=bare(
            "vllm.v1.core.kv_cache_manager:KVCacheManager", block_pool=SimpleNamespace(get_usage=lambda: 0)
        ),
        structured_output_manager=bare("vllm.v1.structured_output:StructuredOutputManager"),
        connector=bare("cpu_platform.connector:SlowConnector"),
    )
    _waits.GrammarWatch(Loop()).attach(scheduler)
    _waits.TransferWatch(Loop()).attach(scheduler)
    _scheduler.SchedulerWatch(scheduler, Loop()).attach()

    importlib.import_module("vllm.entrypoints.serve")
    # The engine shuts its client down when it is collected.
    client = bare("vllm.v1.engine.core_client:DPLBAsyncMPClient", shutdown=lambda **_: None)
    engine = bare("vllm.v1.engine.async_llm:AsyncLLM", engine_core=client)
    _frontend.FrontendWatch(bare("vllm.v1.engine.output_processor:OutputProcessor"), [0, 1]).attach(engine)


def describe(owner: Any, method: str) -> str:
    kind = owner if isinstance(owner, (type, ModuleType)) else type(owner)
    # The tests' connector overrides a method of vLLM's.
    if kind.__name__ == "SlowConnector":
        kind = kind.__base__
    signature = inspect.signature(getattr(kind, method))
    plain = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in signature.parameters.values()
    ]
    return f"{kind.__name__}.{method}{inspect.Signature(plain)}".replace("Ellipsis", "…")


def hooking_calls() -> set[tuple[str, int]]:
    """The file and line of each call in the plugin that hooks something."""
    calls = set()
    for file in PLUGIN.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            name = getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""
            if name.startswith("watch") or (name == "time" and node.args):
                calls.add((str(file), node.lineno))
    return calls


def test_no_hooked_function_has_changed(
    hooked: list[Any], monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    attach_everything(monkeypatch)
    assert not [message for message in caplog.messages if message.startswith("stepwatch:")]
    reached = {caller for _, _, callers in hooked for caller in callers}
    assert hooking_calls() - reached == set(), "`attach_everything` must reach every hook"

    signatures = sorted({describe(owner, method) for owner, method, _ in hooked})
    if os.environ.get("UPDATE_SIGNATURES"):
        SIGNATURES.write_text("".join(f"{signature}\n" for signature in signatures))
    assert signatures == SIGNATURES.read_text().splitlines()
