"""Wrappers around the CUDA driver and NVML."""
