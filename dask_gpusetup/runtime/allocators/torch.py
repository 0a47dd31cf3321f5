"""PyTorch's caching allocator, which has no hook for an allocation that fails."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from dask_gpusetup.runtime.allocators.allocator import Usage
from dask_gpusetup.runtime.allocators.capping import AdjustableCap

_STATS = "active_bytes", "reserved_bytes", "inactive_split_bytes", "inactive_split"


class PyTorch(AdjustableCap):
    module = "torch"
    title = "PyTorch"
    _is_starting = False

    def usage(self, ordinal: int) -> Usage | None:
        cuda = self.api.cuda
        if not cuda.is_initialized() or self.uses_other_allocator():
            return None
        stats = cuda.memory_stats_as_nested_dict(ordinal)
        used, reserved, gap_bytes, gaps = (stats[n]["all"]["current"] for n in _STATS)
        if not reserved:
            return None
        maximum = self._get(ordinal)
        return Usage(used, reserved, maximum, is_cache=True, gaps=(gap_bytes, gaps))

    def release(self) -> None:
        self.api.cuda.empty_cache()

    def route(self, undo: ExitStack) -> None:
        _change_allocator()

    def attach(self, ready: Callable[[], None], undo: ExitStack) -> None:
        def on_start() -> None:
            self._is_starting = True
            ready()

        # Setting a cap now would start PyTorch's allocator, after which neither RMM
        # nor the user could choose another. This runs before its first allocation.
        self.api.cuda._lazy_call(on_start)

    def has_started(self) -> bool:
        return self._is_starting or bool(self.api.cuda.is_initialized())

    def uses_other_allocator(self) -> bool:
        backend = self.api.cuda.get_allocator_backend()
        return backend not in ("native", "cudaMallocAsync")

    def cap(self, caps: Mapping[int, int]) -> None:
        # A pluggable allocator raises when it is asked for its cap.
        if not self.uses_other_allocator():
            super().cap(caps)

    def _get(self, ordinal: int) -> int | None:
        # Before version 2.6 a cap cannot be read back.
        if not hasattr(self.api.cuda, "get_per_process_memory_fraction"):
            return self.caps.get(ordinal)
        fraction = self.api.cuda.get_per_process_memory_fraction(ordinal)
        if fraction >= 1:
            return None
        total = self.totals.get(ordinal)  # which only an adapter that caps is given
        total = total or self.api.cuda.get_device_properties(ordinal).total_memory
        return round(float(fraction * total))

    def _set(self, ordinal: int, nbytes: int | None) -> None:
        fraction = 1.0 if nbytes is None else nbytes / self.totals[ordinal]
        self.api.cuda.set_per_process_memory_fraction(fraction, ordinal)

    def _has_variable(self) -> bool:
        return any(
            "per_process_memory_fraction" in os.environ.get(name, "")
            for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
        )


@functools.cache
def _change_allocator() -> None:
    """PyTorch takes one change, before it first uses the GPU, and keeps it for good."""
    import torch
    from rmm.allocators.torch import rmm_torch_allocator

    if rmm_torch_allocator is None:
        raise RuntimeError("this build of PyTorch cannot use the GPU")
    torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
