"""One adapter for each library that allocates device memory.

An adapter reads its library's usage, empties its cache, caps it, and routes it to RMM,
as far as the library allows. The functions here are about the whole process, and
import no library.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.allocators.allocator import Allocator, Usage
from dask_gpusetup.runtime.allocators.cupy import CuPy
from dask_gpusetup.runtime.allocators.jax import JAX
from dask_gpusetup.runtime.allocators.numba import Numba
from dask_gpusetup.runtime.allocators.rmm import RMM
from dask_gpusetup.runtime.allocators.tensorflow import TensorFlow
from dask_gpusetup.runtime.allocators.torch import PyTorch

_KINDS = CuPy, Numba, PyTorch, JAX, TensorFlow, RMM

#: The types given to `register_device_type`, whose allocators give no figures. Each
#: has the function that empties its cache, if it has a cache.
registered: dict[type, Callable[[], object] | None] = {}


def _imported() -> list[Allocator]:
    return [kind() for kind in _KINDS if sys.modules.get(kind.module) is not None]


def usages(ordinal: int, but: str | None = None) -> list[Usage]:
    """Return the figures of each allocator in use on a GPU, except library ``but``.

    This may wait for an allocator's lock, so keep it off the event loop.
    """
    found = []
    for allocator in _imported():
        if allocator.module != but:
            # A library may be half imported, or unable to use the GPU.
            with suppress(Exception), driver.current_context(ordinal):
                if usage := allocator.usage(ordinal):
                    found.append(usage._replace(module=allocator.module))
    return found


def release_caches() -> None:
    """Have every allocator give back what it does not use. It may wait for the GPU."""
    releases = [allocator.release for allocator in _imported()]
    for release in filter(None, [*releases, *registered.copy().values()]):
        for ordinal in driver.own_ordinals():
            # One library's failure must not keep the others' caches full.
            with suppress(Exception), driver.current_context(ordinal):
                release()


def has_unmeasured_cache() -> bool:
    """Whether `release_caches` may free more than `usages` shows."""
    return any(registered.copy().values())


def has_unmeasured_pool() -> bool:
    """Whether the process holds idle bytes in a pool that `usages` does not show."""
    with suppress(Exception):  # TensorFlow is absent or half imported
        return TensorFlow().has_started()
    return False


def is_in_use() -> bool:
    """Whether a library may have allocated device memory. It makes no context."""
    with suppress(SetupError):  # the GPU is lost, and its memory with it
        if registered or _imported():
            return bool(driver.started_on()) and not driver.is_unused()
    return False
