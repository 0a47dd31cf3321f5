"""Caps for JAX and TensorFlow, which read one fraction as they start on the GPUs.

Both then take all of it at once, on every GPU that they see, unless told to grow.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.pieces.memory_share.library import Held, Library
from dask_gpusetup.runtime import frameworks

_JAX_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_JAX_OLDER_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_OPTIONS = "generate_pjrt_gpu_plugin_options"
_JAX_VISIBLE = "jax_cuda_visible_devices"
_JAX_DEFAULT = 0.75
_TF_OPTIONS = "_compute_gpu_options"


class _Preallocating(Library):
    reads_cap_once = True
    #: The largest fraction to give.
    _most = 1.0
    #: The fraction that we have set.
    _ours: float | None = None

    def _set(self, fraction: float | None) -> None:
        """Put the fraction where the library reads it. None takes ours away."""

    def cap(self, caps: Mapping[int, int]) -> None:
        if all(map(self.has_user_cap, caps)):
            self.uncap()
        elif not self.has_started():
            fractions = (nbytes / self.totals[gpu] for gpu, nbytes in caps.items())
            fraction = min(self._most, *fractions)
            self._set(fraction)
            self._ours = fraction
            self.caps = {gpu: round(fraction * self.totals[gpu]) for gpu in caps}

    def uncap(self) -> None:
        self._set(None)
        self._ours, self.caps = None, {}


class JAX(_Preallocating):
    module = "jax"
    title = "JAX"
    # JAX leaves the rest for cuBLAS, cuDNN and NCCL, and a cap must not raise that.
    _most = _JAX_DEFAULT

    def attach(self, ready: Callable[[], None], undo: ExitStack) -> None:
        # JAX ignores the variable of this name.
        if self.api.config.read(_JAX_VISIBLE) == "all":
            own = ",".join(map(str, self.totals))
            self.api.config.update(_JAX_VISIBLE, own)
            undo.callback(self._show_peers, own)
        client = sys.modules.get("jaxlib.xla_client")
        if hasattr(client, _JAX_OPTIONS):
            undo.enter_context(patched(client, _JAX_OPTIONS, self._options))
        ready()

    def _show_peers(self, own: str) -> None:
        if self.api.config.read(_JAX_VISIBLE) == own:
            self.api.config.update(_JAX_VISIBLE, "all")

    def _options(self, options: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        # JAX raises if both names are set, and a task may set the older one after
        # the import.
        if os.environ.get(_JAX_OLDER_FRACTION):
            self.uncap()
        return options(*args, **kw)

    def has_started(self) -> bool:
        return frameworks.jax_backend() is not None

    def held(self, ordinal: int) -> Held:
        if (device := frameworks.jax_device(ordinal)) is None:
            return Held()
        if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0"):
            nbytes = (device.memory_stats() or {}).get("pool_bytes", 0)
        elif self._allocator() == "platform":
            nbytes = 0
        else:
            given = os.environ.get(_JAX_OLDER_FRACTION) or os.environ.get(_JAX_FRACTION)
            nbytes = round(float(given or _JAX_DEFAULT) * self.totals[ordinal])
        return Held(nbytes, nbytes)

    def _allocator(self) -> str:
        return os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower()

    def uses_other_allocator(self) -> bool:
        # To the driver's pool the fraction is how much to keep, and not a limit.
        return self._allocator() in ("platform", "cuda_async")

    def has_user_cap(self, ordinal: int) -> bool:
        is_other = os.environ.get(_JAX_FRACTION, "") not in ("", repr(self._ours))
        return is_other or bool(os.environ.get(_JAX_OLDER_FRACTION))

    def _set(self, fraction: float | None) -> None:
        if fraction is not None:
            os.environ[_JAX_FRACTION] = repr(fraction)
        elif os.environ.get(_JAX_FRACTION) == repr(self._ours):
            del os.environ[_JAX_FRACTION]


class TensorFlow(_Preallocating):
    """The cap is added to the GPU options as the eager context computes them.

    It cannot be set earlier, since the user's calls may follow. ``set_memory_growth``
    raises after a logical device, and a fraction beside one keeps TensorFlow from
    starting.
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
        context = frameworks.tensorflow_context()
        if not hasattr(context, _TF_OPTIONS):  # `patched` would blame Dask
            raise AttributeError(f"this version has no Context.{_TF_OPTIONS}")
        undo.enter_context(patched(context, _TF_OPTIONS, self._options))
        ready()

    def _options(self, compute: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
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
        return frameworks.tensorflow_has_started()

    def uses_other_allocator(self) -> bool:
        return os.environ.get("TF_GPU_ALLOCATOR", "").startswith("cuda_malloc")

    def _users_fraction(self) -> float:
        config = frameworks.tensorflow_context()._config
        return (
            0 if config is None else config.gpu_options.per_process_gpu_memory_fraction
        )

    def _logical_devices(self, ordinal: int) -> list[Any]:
        gpu = self._gpus().get(ordinal)
        found = gpu and self.api.config.get_logical_device_configuration(gpu)
        return found or []

    def held(self, ordinal: int) -> Held:
        has_pool = self.has_started() and not self.uses_other_allocator()
        if not has_pool or ordinal not in (gpus := self._gpus()):
            return Held()
        experimental = self.api.config.experimental
        grows = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
        if logical := self._logical_devices(ordinal):
            nbytes = int(sum(device.memory_limit for device in logical) * 2**20)
        elif grows or experimental.get_memory_growth(gpus[ordinal]):
            name = f"GPU:{list(gpus).index(ordinal)}"
            nbytes = experimental.get_memory_info(name)["peak"]
        else:
            fraction = self._users_fraction() or self._ours or 1
            nbytes = round(fraction * self.totals[ordinal])
        return Held(nbytes, nbytes)

    def has_user_cap(self, ordinal: int) -> bool:
        return bool(self._users_fraction() or self._logical_devices(ordinal))
