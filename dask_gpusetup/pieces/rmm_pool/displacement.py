"""Noticing that other code has installed an RMM resource in the pool's place."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Worker

from dask_gpusetup.errors import logger
from dask_gpusetup.pieces.rmm_pool.rmm_stack import Stack
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.runtime.periodic import periodically

_SECONDS = 0.25


@contextmanager
def watching(worker: Worker, stack: Stack, memory: DeviceMemory) -> Iterator[None]:
    """Within a block, keep ``memory.pool`` at ``stack`` for as long as RMM uses it.

    The stack is *displaced* when other code installs another resource for its GPU. Once
    it is also empty, its memory goes back to the GPU, unless that code has kept a
    reference in order to put it back.
    """
    has_warned = False

    def check() -> None:
        nonlocal has_warned
        other, was_displaced = stack.displaced_by(), memory.pool is None
        memory.pool = None if other else stack
        if not other:
            stack.retain()
        # Act only at the second check that finds it displaced, since an allocation from
        # it may have been under way at the first.
        elif was_displaced:
            if not has_warned:
                logger.warning(
                    "Other code has put a %s in the place of RMMPool's resource on "
                    "device %d, so its limits no longer hold. Drop RMMPool, or keep "
                    "that code from setting RMM's resource.",
                    other,
                    stack.ordinal,
                )
            has_warned = True
            if stack.top is not None and not stack.allocated():
                asyncio.get_running_loop().run_in_executor(None, stack.release)

    memory.pool = stack
    try:
        memory.adjust_caps()
        with periodically(worker, f"rmm-displaced-{stack.ordinal}", check, _SECONDS):
            yield
    finally:
        memory.pool = None
        memory.adjust_caps()
