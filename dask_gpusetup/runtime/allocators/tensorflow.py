"""TensorFlow's pool, whose size can be set and estimated, but not read."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.runtime.allocators.allocator import Usage
from dask_gpusetup.runtime.allocators.capping import StartingCap

_OPTIONS = "_compute_gpu_options"


class TensorFlow(StartingCap):
    """The cap is added to the GPU options as the eager context computes them.

    It cannot be set earlier, since the user's calls may follow. ``set_memory_growth``
    raises once a logical device is configured, and TensorFlow does not start with both
    a logical device and a memory fraction.
    """

    module = "tensorflow"
    title = "TensorFlow"

    def _gpus(self) -> dict[int, Any]:
        """Return the GPUs that TensorFlow will use, by ordinal."""
        visible = self.api.config.get_visible_devices("GPU")
        every = enumerate(self.api.config.list_physical_devices("GPU"))
        return {ordinal: gpu for ordinal, gpu in every if gpu in visible}

    def attach(self, ready: Callable[[], None], undo: ExitStack) -> None:
        every, gpus = self.api.config.list_physical_devices("GPU"), self._gpus()
        if len(gpus) == len(every) and not self.has_started():
            own = [gpus[ordinal] for ordinal in self.totals if ordinal in gpus]
            self.api.config.set_visible_devices(own, "GPU")
            undo.callback(self._show_peers, own, every)
        context = _context()
        for name in (_OPTIONS, "_initialize_lock"):
            if not hasattr(context, name):  # `patched` would blame Dask
                raise AttributeError(f"this version has no Context.{name}")
        undo.enter_context(patched(context, _OPTIONS, self._options))
        ready()

    def _options(self, compute: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        # The options are also computed for code that only reads a setting.
        if _context()._initialize_lock.locked() and not self.has_started():
            self._before_start()
        options, fraction = compute(*args, **kw), self._ours
        if fraction and not self._users_fraction():
            # Any logical device, even of the CPU, gives each GPU an entry.
            entries = options.experimental.virtual_devices
            if not entries:
                options.per_process_gpu_memory_fraction = fraction
            mebibytes = fraction * min(self.totals.values()) / 2**20
            for entry in entries:
                if not entry.memory_limit_mb:
                    entry.memory_limit_mb.append(mebibytes)
        return options

    def _show_peers(self, own: list[Any], every: list[Any]) -> None:
        if list(self._gpus().values()) == own and not self.has_started():
            self.api.config.set_visible_devices(every, "GPU")

    def has_started(self) -> bool:
        # Each public function that tells this would start it.
        context = _context()
        is_running = context._context_handle is not None
        return is_running and bool(context.get_visible_devices("GPU"))

    def uses_other_allocator(self) -> bool:
        return os.environ.get("TF_GPU_ALLOCATOR", "").startswith("cuda_malloc")

    def _users_fraction(self) -> float:
        config = _context()._config
        return (
            0 if config is None else config.gpu_options.per_process_gpu_memory_fraction
        )

    def _logical_devices(self, ordinal: int) -> list[Any]:
        gpu = self._gpus().get(ordinal)
        found = gpu and self.api.config.get_logical_device_configuration(gpu)
        return found or []

    def held(self, ordinal: int) -> Usage:
        has_started = self.has_started()
        has_pool = has_started or self._is_starting
        has_pool &= not self.uses_other_allocator()
        if not has_pool or ordinal not in (gpus := self._gpus()):
            return Usage()
        experimental = self.api.config.experimental
        grows = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
        if logical := self._logical_devices(ordinal):
            nbytes = int(sum(device.memory_limit for device in logical) * 2**20)
        elif grows or experimental.get_memory_growth(gpus[ordinal]):
            name = f"GPU:{list(gpus).index(ordinal)}"
            nbytes = experimental.get_memory_info(name)["peak"] if has_started else 0
        else:
            fraction = self._users_fraction() or self._ours or 1
            nbytes = round(fraction * self.totals[ordinal])
        return Usage(nbytes, nbytes)

    def has_user_cap(self, ordinal: int) -> bool:
        return bool(self._users_fraction() or self._logical_devices(ordinal))


def _context() -> Any:
    return sys.modules["tensorflow.python.eager.context"].context()
