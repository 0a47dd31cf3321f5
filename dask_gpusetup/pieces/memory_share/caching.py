"""Caps for PyTorch and CuPy, whose caching allocators take a new one at any time."""

from __future__ import annotations

import math
import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.pieces.memory_share.library import Held, Library


class _Caching(Library):
    """A library with a cap for each GPU, of which None is no cap."""

    @abstractmethod
    def _get(self, ordinal: int) -> int | None: ...

    @abstractmethod
    def _set(self, ordinal: int, nbytes: int | None) -> None: ...

    @abstractmethod
    def _has_variable(self) -> bool:
        """Whether the user has set the library's variable, even to no cap."""

    def __init__(self, totals: Mapping[int, int]) -> None:
        super().__init__(totals)
        self._users: set[int] = set()

    def has_user_cap(self, ordinal: int) -> bool:
        with driver.current_context(ordinal):
            found, ours = self._get(ordinal), self.caps.get(ordinal)
        # PyTorch rounds bytes to a fraction and back.
        is_ours = math.isclose(found or 0, ours or 0, abs_tol=2)
        if not is_ours or (ours is None and self._has_variable()):
            self._users.add(ordinal)
            self.caps.pop(ordinal, None)
        return ordinal in self._users

    def cap(self, caps: Mapping[int, int]) -> None:
        for ordinal, nbytes in caps.items():
            if not self.has_user_cap(ordinal) and self.caps.get(ordinal) != nbytes:
                with driver.current_context(ordinal):
                    self._set(ordinal, nbytes)
                self.caps[ordinal] = nbytes

    def uncap(self) -> None:
        for ordinal in list(self.caps):
            if not self.has_user_cap(ordinal):
                with driver.current_context(ordinal):
                    self._set(ordinal, None)
                del self.caps[ordinal]


class PyTorch(_Caching):
    module = "torch"
    title = "PyTorch"
    _is_starting = False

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

    def held(self, ordinal: int) -> Held:
        if not self.api.cuda.is_initialized() or self.uses_other_allocator():
            return Held()
        stats = self.api.cuda.memory_stats_as_nested_dict(ordinal)
        names = "active_bytes", "reserved_bytes"
        return Held(*(stats[name]["all"]["current"] for name in names))

    def _get(self, ordinal: int) -> int | None:
        # Before version 2.6 a cap cannot be read back.
        if not hasattr(self.api.cuda, "get_per_process_memory_fraction"):
            return self.caps.get(ordinal)
        fraction = self.api.cuda.get_per_process_memory_fraction(ordinal)
        return round(fraction * self.totals[ordinal]) if fraction < 1 else None

    def _set(self, ordinal: int, nbytes: int | None) -> None:
        fraction = 1.0 if nbytes is None else nbytes / self.totals[ordinal]
        self.api.cuda.set_per_process_memory_fraction(fraction, ordinal)

    def _has_variable(self) -> bool:
        return any(
            "per_process_memory_fraction" in os.environ.get(name, "")
            for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
        )


class CuPy(_Caching):
    """CuPy's default memory pool, whose methods act on the current GPU."""

    module = "cupy"
    title = "CuPy"
    _has_allocated = False

    def has_started(self) -> bool:
        if not self._has_allocated:
            self._has_allocated = any(self.held(gpu).reserved for gpu in self.totals)
        return self._has_allocated

    def uses_other_allocator(self) -> bool:
        owner = getattr(self.api.cuda.get_allocator(), "__self__", None)
        return owner is not self.api.get_default_memory_pool()

    def held(self, ordinal: int) -> Held:
        pool = self.api.get_default_memory_pool()
        with driver.current_context(ordinal):
            return Held(pool.used_bytes(), pool.total_bytes())

    def _get(self, ordinal: int) -> int | None:
        return self.api.get_default_memory_pool().get_limit() or None

    def _set(self, ordinal: int, nbytes: int | None) -> None:
        self.api.get_default_memory_pool().set_limit(size=nbytes or 0)

    def _has_variable(self) -> bool:
        return "CUPY_GPU_MEMORY_LIMIT" in os.environ
