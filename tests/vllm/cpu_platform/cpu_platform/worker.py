"""vLLM's CPU worker on PyTorch's own operations, with faults to inject."""

import time
from typing import Any

import torch
from vllm import _cpu_ops
from vllm.utils.cpu_resource_utils import get_memory_affinity
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.cpu_worker import CPUWorker

from . import attention, batch, experts
from .faults import Fault


class TorchCpuWorker(CPUWorker):
    delay_seconds = 0.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        for name, operation in (attention.OPERATIONS | batch.OPERATIONS).items():
            setattr(_cpu_ops, name, operation)
        experts.install()
        # Otherwise each replica would need a NUMA node of its own.
        cpu_worker.get_worker_memory_nodes = lambda assigned: get_memory_affinity()
        self._fault = Fault()
        super().__init__(*args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._fault.happen_before(self.model_runner.structured_outputs_worker, "apply_grammar_bitmask", "masks")

        # A custom operation, so that torch.compile keeps the delay where it is.
        @torch.library.custom_op("cpu_platform::delay", mutates_args=["hidden"])
        def delay(hidden: torch.Tensor) -> None:
            if self.delay_seconds:
                time.sleep(self.delay_seconds)

        # The plugin samples the middle layers of a compiled model.
        layers = self.get_model().model.layers
        mlp = layers[(len(layers) - 1) // 2].mlp
        forward = mlp.forward

        def delayed(hidden: torch.Tensor) -> Any:
            delay(hidden)
            return forward(hidden)

        mlp.forward = delayed

    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            self._fault.happen("step")
        return super().execute_model(scheduler_output)

    def arm_worker_fault(self, kind: str, seconds: str, place: str) -> None:
        self._fault.arm(kind, seconds, place)

    def delay_mlp(self, rank: str, seconds: str) -> None:
        """Slows one MLP of one rank, counted across replicas. Tests call this through `/collective_rpc`."""
        parallel = self.parallel_config
        number = parallel.data_parallel_index * parallel.world_size + self.rank % parallel.world_size
        self.delay_seconds = float(seconds) if number == int(rank) else 0.0
