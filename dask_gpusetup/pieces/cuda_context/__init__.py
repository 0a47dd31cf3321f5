"""The `CUDAContext` piece."""
