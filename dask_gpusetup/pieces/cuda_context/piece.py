"""Start CUDA on the worker's GPUs before any task does."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from dask.typing import Key
from distributed import Worker

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import bare_uuid
from dask_gpusetup.model.plan import Applied
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime


@dataclass(frozen=True, repr=False)
class CUDAContext(Piece):
    """Create a CUDA context on each of the worker's GPUs, and check that by UUID.

    It is the primary context, which CuPy, Numba, PyTorch and RMM share. So a broken
    driver, a full GPU or an exclusive compute mode shows at the start, not in a task.

    Raises
    ------
    SetupError
        On the worker, if a context cannot be made, or is not on the assigned GPU.

    Notes
    -----
    - Libraries start on device 0, since no context is made current.
    - Undoing the piece leaves the contexts: libraries may have memory in them.
    - If a GPU falls off the bus, the worker closes for good, its command exits
      non-zero, and its tasks run elsewhere.
    - Without `HealthCheck`, a dead context is only reported. The worker stays, and
      fails every task that uses the GPU.

    Examples
    --------
    >>> from dask_gpusetup import CUDAContext, DeviceAssignment, GPUSetup
    >>> GPUSetup(CUDAContext(), DeviceAssignment())
    GPUSetup(DeviceAssignment(), CUDAContext())
    """

    stage = Stage.CONTEXT

    def _begin_apply(self, worker: Worker, slot: Slot) -> None:
        driver.create_contexts()

    def apply(self, worker: Worker, slot: Slot) -> Applied:
        for device, ordinal in zip(slot.devices, driver.own_ordinals(), strict=True):
            found = driver.context_uuid(ordinal)
            if found != bare_uuid(device.uuid):
                raise SetupError(
                    f"CUDA started on GPU-{found}, not on the assigned {device}",
                    "Let nothing else in the worker change CUDA_VISIBLE_DEVICES",
                )
        watch = WorkerRuntime.of(worker).watch
        undo = ExitStack()
        undo.enter_context(watch.running_without_handler(slot.devices, _keys_on_device))

        def status() -> dict[str, Any]:
            problems = [watch.problem._asdict()] if watch.problem else []
            return {"uuid": slot.devices[0].uuid, "problems": problems}

        return Applied(undo=undo.close, status=status)


def _keys_on_device(worker: Worker) -> set[Key]:
    # Imported late, since it brings the spilling code and only a lost GPU needs it.
    from dask_gpusetup.spill.on_device import keys_on_device

    return keys_on_device(worker)
