"""CuPy's memory pools, which are caches: they give idle blocks back when asked."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any

from dask_gpusetup.runtime.allocators.allocator import Usage
from dask_gpusetup.runtime.allocators.capping import AdjustableCap


class CuPy(AdjustableCap):
    """The cap is on the default pool. A pool's methods act on the current GPU."""

    module = "cupy"
    title = "CuPy"
    _has_allocated = False

    def _pools(self) -> list[Any]:
        """Return the default memory pool, and the user's if one is set in its place."""
        default = self.api.get_default_memory_pool()
        current = getattr(self.api.cuda.get_allocator(), "__self__", None)
        is_pool = isinstance(current, self.api.cuda.MemoryPool)
        return [default, current] if is_pool and current is not default else [default]

    def usage(self, ordinal: int) -> Usage | None:
        pools = self._pools()
        if not (reserved := sum(pool.total_bytes() for pool in pools)):
            return None
        used = sum(pool.used_bytes() for pool in pools)
        return Usage(used, reserved, pools[-1].get_limit() or None, is_cache=True)

    def release(self) -> None:
        for pool in self._pools():
            pool.free_all_blocks()

    def route(self, undo: ExitStack) -> None:
        import cupy
        from rmm.allocators.cupy import rmm_cupy_allocator

        undo.callback(cupy.cuda.set_allocator, cupy.cuda.get_allocator())
        cupy.cuda.set_allocator(rmm_cupy_allocator)

    def has_started(self) -> bool:
        if not self._has_allocated:
            self._has_allocated = any(self.held(gpu).reserved for gpu in self.totals)
        return self._has_allocated

    def uses_other_allocator(self) -> bool:
        owner = getattr(self.api.cuda.get_allocator(), "__self__", None)
        return owner is not self.api.get_default_memory_pool()

    def _get(self, ordinal: int) -> int | None:
        return self.api.get_default_memory_pool().get_limit() or None

    def _set(self, ordinal: int, nbytes: int | None) -> None:
        self.api.get_default_memory_pool().set_limit(size=nbytes or 0)

    def _has_variable(self) -> bool:
        return "CUPY_GPU_MEMORY_LIMIT" in os.environ
