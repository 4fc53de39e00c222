"""vLLM's CPU platform, without its compiled kernels."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchCpuPlatform(CpuPlatform):
    simple_compile_backend = os.environ.get("CPU_PLATFORM_COMPILE_BACKEND", "inductor")

    @classmethod
    def get_cpu_architecture(cls) -> Any:
        # On an architecture that it does not know, vLLM needs no Triton and sends collectives through gloo.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has none for the CPU."""

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        # As on a GPU, so that torch.compile leaves them opaque.
        return True

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        overlap = config.scheduler_config.async_scheduling
        executor = config.parallel_config.distributed_executor_backend
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        super().check_and_update_config(config)
        # The CPU platform changes these three, but they are how vLLM runs on a GPU.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method
        config.parallel_config.distributed_executor_backend = executor
        config.scheduler_config.async_scheduling = overlap
        config.parallel_config.worker_cls = "cpu_platform.worker.TorchCpuWorker"
