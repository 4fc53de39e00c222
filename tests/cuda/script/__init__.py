"""What `tests/cuda/on_gpu` runs."""
