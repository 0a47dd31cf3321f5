"""The one place that calls the CUDA driver or NVML."""
