"""A rank on an NVIDIA GPU, timed by the device. It needs PyTorch and Triton, and imports them only when it reports."""

from ._rank import CudaRank

__all__ = ["CudaRank"]
