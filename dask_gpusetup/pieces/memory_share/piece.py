"""Hold the libraries in a worker to its share of each GPU."""

from __future__ import annotations

import asyncio
import importlib
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from dask.utils import format_bytes
from distributed import Worker

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.piece import attribute_errors_to
from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.sizes import Size, parse_size, to_bytes
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime


@dataclass(frozen=True, repr=False)
class MemoryShare(Piece):
    """Cap PyTorch, JAX, TensorFlow and CuPy at the worker's share of each of its GPUs.

    A worker that wants too much then fails alone. Each library is capped when other
    code imports it, unless you set its own limit or allocator.

    Parameters
    ----------
    size
        The most that the worker may allocate on each GPU. By default, and at most,
        the slot less the CUDA context and some room for that to grow.

    Raises
    ------
    SetupError
        If `size` exceeds the slot, or the context fills it. On a running worker, if JAX
        or TensorFlow has started, or a library or pool exceeds the share. Also in a
        task, if a library's version cannot be capped.

    Notes
    -----
    - The context may grow by 1/32 of the slot, at most 1 GiB. If yours grow more, give
      a size such as ``0.9``.
    - XGBoost, direct ``cudaMalloc`` calls and child processes are not capped, nor are
      PyTorch and CuPy on a peer's GPU. Numba and cuDF need an `RMMPool`.
    - An `RMMPool` and the spill limit fit into the share. **Libraries outside the pool
      get the share less its maximum**, so give it a ``maximum``. Managed pools do not
      count.
    - Each library gets the share less what the others hold. If JAX or TensorFlow grows
      on demand beside another, the sum can exceed it: cap each yourself.
    - JAX and TensorFlow see only the worker's own GPUs, and JAX gets at most its usual
      0.75. Once either has started, changing the piece takes a restart.

    Examples
    --------
    >>> from dask_gpusetup import Device, MemoryShare, Slot
    >>> slot = Slot(Device(0, "GPU-0", "NVIDIA H100", 80 * 2**30), workers_per_gpu=2)
    >>> MemoryShare(0.9).plan(slot).figures["size"] // 2**30
    36
    """

    size: Size = None

    stage = Stage.POOL - 5

    def __post_init__(self) -> None:
        self.normalise(size=parse_size)

    def plan(self, slot: Slot) -> Plan:
        size = self._bytes(slot)
        if size > slot.memory:
            raise SetupError(
                f"the size, {format_bytes(size)}, is above the "
                f"{format_bytes(slot.memory)} of this worker's slot on {slot.device}",
                "Lower it (--memory-share), or give it as a fraction like 0.8",
            )
        return Plan(figures={"size": size})

    def _bytes(self, slot: Slot) -> int:
        size = to_bytes(self.size, slot.memory)
        return slot.memory if size is None else max(size, 1)

    async def _wait_until_ready(self, worker: Worker, slot: Slot) -> None:
        from dask_gpusetup.pieces.memory_share import caps, sizing

        # A task may be importing one. Importing it again waits until it is whole.
        for module in sys.modules.keys() & {kind.module for kind in caps.LIBRARIES}:
            with suppress(Exception):  # that task is told why the import fails
                await asyncio.to_thread(importlib.import_module, module)
        # A context's size is measured once, and cached. If the contexts exist already,
        # do that now, in a thread, so that `apply` does not block the event loop.
        in_use = driver.started_on() and not driver.is_unused()
        if in_use and WorkerRuntime.of(worker).slot == slot:
            with attribute_errors_to(self):
                await asyncio.to_thread(sizing.measure, worker, slot, slot.memory)

    def _begin_apply(self, worker: Worker, slot: Slot) -> None:
        driver.create_contexts()

    def apply(self, worker: Worker, slot: Slot) -> Applied:
        from dask_gpusetup.pieces.memory_share import caps, sizing

        gpus = sizing.measure(worker, slot, self._bytes(slot))
        libraries, undo = caps.Caps(gpus), ExitStack()
        undo.enter_context(libraries.enforced(WorkerRuntime.of(worker).gate))
        return Applied(undo.close, libraries.obstacle, libraries.status)
