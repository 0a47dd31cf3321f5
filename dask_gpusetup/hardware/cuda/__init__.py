"""Wrappers around the CUDA driver and NVML. A few other modules call both directly."""
