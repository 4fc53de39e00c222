"""A vLLM platform plugin that runs the official CUDA wheel on the CPU. It decodes greedily, and is only for tests."""


def platform() -> str:
    return "cpu_platform.platform.TorchCpuPlatform"
