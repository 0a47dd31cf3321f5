"""JAX's pool, whose size is a fraction that JAX reads from the environment."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.runtime.allocators.allocator import Usage
from dask_gpusetup.runtime.allocators.capping import StartingCap

_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLDER_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_OPTIONS = "generate_pjrt_gpu_plugin_options"
_VISIBLE = "jax_cuda_visible_devices"
_DEFAULT = 0.75


class JAX(StartingCap):
    module = "jax"
    title = "JAX"
    # JAX leaves the rest for cuBLAS, cuDNN and NCCL, and a cap must not raise that.
    _most = _DEFAULT

    def usage(self, ordinal: int) -> Usage | None:
        device = _device(ordinal)
        stats = device and device.memory_stats()
        if not stats or not stats.get("pool_bytes"):  # it allocates from the driver
            return None
        maximum = stats.get("bytes_limit")
        return Usage(stats["bytes_in_use"], stats["pool_bytes"], maximum)

    def attach(self, ready: Callable[[], None], undo: ExitStack) -> None:
        # Hide other workers' GPUs by JAX's config: it ignores the matching variable.
        if self.api.config.read(_VISIBLE) == "all":
            own = ",".join(map(str, self.totals))
            self.api.config.update(_VISIBLE, own)
            undo.callback(self._show_peers, own)
        client = sys.modules.get("jaxlib.xla_client")
        if hasattr(client, _OPTIONS):
            undo.enter_context(patched(client, _OPTIONS, self._options))
        ready()

    def _show_peers(self, own: str) -> None:
        if self.api.config.read(_VISIBLE) == own:
            self.api.config.update(_VISIBLE, "all")

    def _options(self, options: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        # JAX raises if both names are set, and a task may set the older one after
        # the import.
        if os.environ.get(_OLDER_FRACTION):
            self.uncap()
        # It reads these options even if it is to use only the CPU.
        platforms = (self.api.config.jax_platforms or "cuda").split(",")
        if {"cuda", "gpu"}.intersection(platforms):
            self._before_start()
        return options(*args, **kw)

    def has_started(self) -> bool:
        return _backend() is not None

    def held(self, ordinal: int) -> Usage:
        is_there = self._is_starting or _device(ordinal) is not None
        if not is_there or self._allocator() == "platform":
            return Usage()
        if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0"):
            nbytes = super().held(ordinal).reserved
        else:  # it takes its whole fraction, at its first allocation at the latest
            given = os.environ.get(_OLDER_FRACTION) or os.environ.get(_FRACTION)
            nbytes = round(float(given or _DEFAULT) * self.totals[ordinal])
        return Usage(nbytes, nbytes)

    def _allocator(self) -> str:
        return os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower()

    def uses_other_allocator(self) -> bool:
        # To the driver's pool the fraction is how much to keep, and not a limit.
        return self._allocator() in ("platform", "cuda_async")

    def has_user_cap(self, ordinal: int) -> bool:
        is_other = os.environ.get(_FRACTION, "") not in ("", repr(self._ours))
        return is_other or bool(os.environ.get(_OLDER_FRACTION))

    def _set(self, fraction: float | None) -> None:
        if fraction is not None:
            os.environ[_FRACTION] = repr(fraction)
        elif os.environ.get(_FRACTION) == repr(self._ours):
            del os.environ[_FRACTION]


def _backend() -> Any:
    """Return JAX's CUDA back end, or None before it has started.

    Each public function that tells this would start it, and so take most of the GPU.
    """
    return sys.modules["jax._src.xla_bridge"]._backends.get("cuda")


def _device(ordinal: int) -> Any:
    """Return JAX's device for a GPU, or None if it has not started there."""
    backend = _backend()
    devices = [] if backend is None else backend.local_devices()
    return next((d for d in devices if d.local_hardware_id == ordinal), None)
