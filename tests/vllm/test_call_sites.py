"""The paths that only a GPU takes: vLLM's real functions call the plugin's hooks, over kernels that do nothing."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import flashinfer.comm
import pytest
import torch
from fake_watcher import FakeWatcher
from stand_ins import gpu_worker
from stepwatch import Rank
from stepwatch._plugin.marks import RankMarks
from stepwatch.vllm import _model, _worker
from vllm.compilation import decorators
from vllm.config import CUDAGraphMode
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import flashinfer_all_reduce
from vllm.model_executor.layers.attention import attention, mla_attention
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.v1.worker.gpu import model_runner

HIDDEN = torch.zeros(1, 64)


def nothing(*_: Any, **__: Any) -> None:
    """It stands in for a kernel."""


@pytest.fixture
def worker(monkeypatch: pytest.MonkeyPatch, watcher: FakeWatcher, hooked: object) -> Iterator[Any]:
    """Its `execute_model` calls `run`, which the test sets, as step 0."""
    made = gpu_worker(monkeypatch)
    ordinary, latent, linear = made.get_model().model.layers
    made.mixers = [ordinary.self_attn.attn, latent.self_attn.attn, linear.linear_attn]
    made.mixers[0].impl.forward = nothing
    made.mixers[1].forward_impl = nothing
    made.mixers[2]._forward_core = nothing
    made.mixers[2]._forward_core_fused_norm_packed = lambda **_: made.mixers[2]._forward_core()
    made.execute_model = lambda _: made.run() or "an output"
    made.execute_dummy_batch = lambda: made.run()
    made.step = lambda: made.execute_model(SimpleNamespace(stepwatch_step=0, total_num_scheduled_tokens=1))
    monkeypatch.setattr(flashinfer.comm, "allreduce_fusion", nothing)
    parallel_state._DP.cpu_all_reduce_ = lambda votes: votes[:, 1].copy_(votes[:, 0])
    parallel_state._TP.device_communicator.all_reduce = lambda _: flashinfer_communicator(monkeypatch)
    with Rank() as rank:
        marks = RankMarks(rank, is_compiling=lambda: False)
        _worker.WorkerWatch(made, marks, None).attach()
        _model.attach(made, marks)
        yield made


def flashinfer_communicator(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(flashinfer_all_reduce, "get_fi_ar_workspace", MagicMock())
    flashinfer_all_reduce.FlashInferAllReduce.all_reduce(MagicMock(), HIDDEN)


def unfused(_: pytest.MonkeyPatch) -> None:
    parallel_state._TP._all_reduce_out_place(HIDDEN)


def fused_by_the_compiler(monkeypatch: pytest.MonkeyPatch) -> None:
    # The pass names compiled kernels as it is imported.
    with patch.object(torch.ops, "_C", MagicMock()):
        from vllm.compilation.passes.fusion import allreduce_rms_fusion

    for name in ("get_fi_ar_workspace", "get_tensor_model_parallel_rank", "get_tp_group", "current_platform"):
        monkeypatch.setattr(allreduce_rms_fusion, name, MagicMock())
    monkeypatch.setattr(allreduce_rms_fusion, "_select_flashinfer_allreduce_use_oneshot", nothing)
    pattern = flashinfer.comm.AllReduceFusionPattern.kARResidualRMSNorm
    allreduce_rms_fusion.call_trtllm_fused_allreduce_norm(HIDDEN, HIDDEN, HIDDEN, 1e-6, 2, True, True, 8, pattern)


@pytest.mark.parametrize("all_reduce", [unfused, fused_by_the_compiler])
def test_a_step_has_the_same_phases_however_it_reduces(
    worker: Any, watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch, all_reduce: Any
) -> None:
    ordinary, latent, linear = worker.mixers
    monkeypatch.setattr(type(latent), "writes_kv_cache", True)
    latent.hisparse_cache = None
    monkeypatch.setattr(attention, "get_attention_context", lambda _: (None, ordinary, None, None))
    monkeypatch.setattr(mla_attention, "get_attention_context", lambda _: (None, latent, None, None))
    context = SimpleNamespace(no_compile_layers={"linear": linear})
    monkeypatch.setattr(qwen_gdn_linear_attn, "get_forward_context", lambda: context)
    operations = [
        lambda: attention.unified_attention_with_output(*[HIDDEN] * 4, "ordinary"),
        lambda: mla_attention.unified_mla_attention_with_output(*[HIDDEN] * 4, "latent"),
        lambda: qwen_gdn_linear_attn.qwen_gdn_attention_core_fused_norm_packed(*[HIDDEN] * 3, "linear"),
    ]

    def run() -> None:
        all_reduce(monkeypatch)
        for attend in operations:
            attend()
            all_reduce(monkeypatch)
            all_reduce(monkeypatch)

    worker.run = run
    worker.step()
    (report,) = watcher.wait_for("spans")
    layers = [name for mixer in ("full_attn", "full_attn", "linear_attn") for name in (mixer, "nccl", "mlp", "nccl")]
    assert [name for name, _ in report["spans"] if name != "forward"] == ["nccl", *layers]
    assert report["sampled"] == {"full_attn": [2, 2], "linear_attn": [1, 1], "mlp": [3, 3]}


def test_a_model_that_is_compiled_whole_keeps_its_cache_key_and_its_globals(worker: Any) -> None:
    model = worker.get_model()
    assert decorators._model_hash_key(model.forward) == decorators._model_hash_key(type(model).forward)
    assert model.forward.__globals__["__name__"] == type(model).__module__


@pytest.mark.parametrize(("mode", "graph"), [("FULL", "full"), ("PIECEWISE", "piecewise"), ("NONE", "eager")])
def test_the_runners_dispatch_gives_the_graph_and_the_round(
    worker: Any, watcher: FakeWatcher, mode: str, graph: str
) -> None:
    class Dispatched(Exception):
        pass

    runner = MagicMock(dp_size=2, dp_rank=0, lora_config=None, is_encoder_decoder=False, ubatch_runner=None)
    runner.parallel_config.enable_fault_tolerance = False
    runner.gather_batch_req_state.return_value = (None, 1)
    runner.cudagraph_manager.dispatch.return_value = MagicMock(cg_mode=CUDAGraphMode[mode], num_tokens=1, num_reqs=1)
    # The runner reads this next, once it has dispatched.
    type(runner).max_model_len = property(MagicMock(side_effect=Dispatched))
    scheduled = MagicMock(num_scheduled_tokens={"a": 1}, total_num_scheduled_tokens=1, skip_drafts=False)

    def run() -> None:
        with pytest.raises(Dispatched):
            model_runner.GPUModelRunner.execute_model(runner, scheduled, dummy_run=True)

    worker.run = run
    worker.step()
    worker.execute_dummy_batch()
    real, dummy = watcher.wait_for("spans", 2)
    assert (real["graph"], dummy["graph"]) == (graph, graph)
    assert [(each.get("step"), each["lockstep"]["round"], each["lockstep"]["tokens"]) for each in (real, dummy)] == [
        (0, 1, 1),
        (None, 2, 0),
    ]
