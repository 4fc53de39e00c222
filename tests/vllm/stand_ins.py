"""A GPU worker with every feature on, made of vLLM's real classes. None is initialised, so none needs a device."""

import importlib
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from stepwatch.vllm import _model
from vllm.config import CUDAGraphMode
from vllm.distributed import parallel_state

LAYERS = "vllm.model_executor.layers"
COMMUNICATOR = "vllm.distributed.device_communicators.cuda_communicator:CudaCommunicator"


def bare(path: str, **attributes: Any) -> Any:
    module, name = path.split(":")
    kind = getattr(importlib.import_module(module), name)
    made = object.__new__(kind)
    if isinstance(made, torch.nn.Module):
        torch.nn.Module.__init__(made)
    for attribute, value in attributes.items():
        setattr(made, attribute, value)
    return made


def group() -> Any:
    communicator = bare(COMMUNICATOR)
    attributes = {"world_size": 2, "use_custom_op_call": True, "device_communicator": communicator}
    return bare("vllm.distributed.parallel_state:GroupCoordinator", **attributes)


def model() -> Any:
    """Its three layers have ordinary, latent and linear attention."""
    llama = "vllm.model_executor.models.llama"
    backend = bare("vllm.v1.attention.backends.triton_attn:TritonAttentionImpl")
    ordinary = bare(f"{LAYERS}.attention.attention:Attention", impl=backend)
    latent = bare(f"{LAYERS}.attention.mla_attention:MLAAttention", impl=None)
    mixers = [
        {"self_attn": bare(f"{llama}:LlamaAttention", attn=ordinary)},
        {"self_attn": bare(f"{llama}:LlamaAttention", attn=latent)},
        {"linear_attn": bare(f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention")},
    ]
    layers = [bare(f"{llama}:LlamaDecoderLayer", mlp=torch.nn.Module(), **mixer) for mixer in mixers]
    return bare(f"{llama}:LlamaForCausalLM", model=bare(f"{llama}:LlamaModel", layers=torch.nn.ModuleList(layers)))


def gpu_worker(monkeypatch: pytest.MonkeyPatch) -> Any:
    monkeypatch.setattr(_model, "is_on_cpu", lambda: False)
    for name in ("_TP", "_DP", "_EP"):
        monkeypatch.setattr(parallel_state, name, group())
    parallel = SimpleNamespace(
        use_ubatching=False,
        tensor_parallel_size=2,
        data_parallel_size=2,
        enable_expert_parallel=True,
        all2all_backend="deepep_low_latency",
    )
    config = SimpleNamespace(
        parallel_config=parallel,
        speculative_config=object(),
        compilation_config=SimpleNamespace(mode=3, cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE),
        model_config=SimpleNamespace(runner_type="generate", hf_text_config=SimpleNamespace(num_hidden_layers=3)),
    )
    runner = SimpleNamespace(
        structured_outputs_worker=bare("vllm.v1.worker.gpu.structured_outputs:StructuredOutputsWorker"),
        speculator=bare("vllm.v1.worker.gpu.spec_decode.ngram.speculator:NgramGPUSpeculator"),
    )
    built = model()
    return bare("vllm.v1.worker.gpu_worker:Worker", vllm_config=config, model_runner=runner, get_model=lambda: built)
