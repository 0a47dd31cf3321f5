"""Which GPU a worker gets."""

from __future__ import annotations

import re
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from distributed import Worker

from dask_gpusetup import values
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.hardware.inventory import visibility_variables
from dask_gpusetup.hardware.visibility import names_uuid
from dask_gpusetup.model.plain import plain
from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import SlotRequest
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime


@dataclass(frozen=True, repr=False)
class DeviceAssignment(SlotRequest, Piece):
    """Pick the worker's GPU, and put it first in ``CUDA_VISIBLE_DEVICES``.

    Parameters
    ----------
    devices
        The GPUs to choose from, as ``CUDA_VISIBLE_DEVICES`` would name them. By default
        all that the worker inherits. ``[]`` makes CPU workers.
    workers_per_gpu
        How many slots each GPU is divided into.
    when_full
        When every slot is claimed: ``"share"`` a GPU, become a ``"cpu"`` worker,
        ``"wait"`` for a slot, or raise an ``"error"``.
    hide_peers
        Show the worker its own GPUs only. This rules out NVLink and CUDA IPC to others.
    require_gpu
        Fail rather than become a CPU worker when no GPU is visible.
    exclude
        GPUs that workers neither take nor see, named as in ``devices``.
    gpus_per_worker
        How many whole, well-connected GPUs the worker takes, as its devices 0 to N-1.

    Raises
    ------
    ConfigError
        For `gpus_per_worker` with `workers_per_gpu` or MIG instances.
    SetupError
        On the worker, if `devices` names a GPU that it did not inherit, too few GPUs
        are healthy, or CUDA's earlier start rules the choice out.

    Notes
    -----
    - An unknown GPU in `exclude` only warns, so one set-up can serve many hosts.
    - A MIG instance sees no peers.
    - A worker with several GPUs never shares them: ``"share"`` then fails. Its actors
      stay on the GPU that they were built on. A task's copy of an input from another
      GPU is not written back, and device data in an actor's arguments or a task's
      function is not moved.
    - To have JAX or TensorFlow follow a task's GPU, select their device number
      ``current_slot().devices.index(current_device())``.

    Examples
    --------
    >>> from dask_gpusetup import DeviceAssignment, GPUSetup
    >>> halves = DeviceAssignment(devices=[1, 2], workers_per_gpu=2)
    >>> [slot.device.index for slot in GPUSetup(halves).slots()]
    [1, 2, 1, 2]
    """

    stage = Stage.DEVICE
    needs_gpu = False

    def __post_init__(self) -> None:
        self.normalise(
            devices=_device_list,
            workers_per_gpu=values.whole_number(1, 1024),
            when_full=values.choice("share", "cpu", "wait", "error"),
            hide_peers=values.boolean,
            require_gpu=values.boolean,
            exclude=_exclusions,
            gpus_per_worker=values.whole_number(1, 1024),
        )
        if self.require_gpu and self.devices == ():
            raise ConfigError(
                f"{self!r} both requires a GPU and asks for workers without one. "
                "Drop one of the two."
            )
        if self.gpus_per_worker > 1:
            self._check_set()

    def _check_set(self) -> None:
        count, named = self.gpus_per_worker, values.entries(self.devices or ())
        if self.workers_per_gpu > 1:
            raise ConfigError(
                f"{self!r} both gives a worker {count} whole GPUs and divides each "
                f"among {self.workers_per_gpu} workers. Leave one of the two at 1."
            )
        if any(name.startswith("MIG-") for name in named):
            raise ConfigError(
                f"{self!r} names MIG instances, which a process cannot combine. "
                "Name whole GPUs, or drop gpus_per_worker."
            )
        if 0 < len(named) < count:
            raise ConfigError(
                f"{self!r} gives a worker {count} GPUs, but devices names only "
                f"{len(named)}. Name more, or lower gpus_per_worker."
            )

    def plan(self, slot: Slot) -> Plan:
        env = visibility_variables(slot.visible, slot.by_uuid)
        return Plan(env=env, figures={"memory": slot.memory})

    def apply(self, worker: Worker, slot: Slot) -> Applied | None:
        if not slot.other_devices:
            return None
        # Imported late, since only a worker with several GPUs needs them.
        from dask_gpusetup.runtime.task_gpus import placing_tasks
        from dask_gpusetup.transfer.between_gpus import locate

        gate, count = WorkerRuntime.of(worker).gate, len(slot.devices)
        undo = ExitStack()
        undo.enter_context(placing_tasks(worker, gate, count, partial(locate, worker)))
        return Applied(undo.close)


def _device_list(value: Any) -> tuple[int | str, ...] | None:
    if value is None:
        return None
    found = _names(value)
    if len(set(found)) < len(found):
        raise ValueError("repeats a GPU. To share one, raise workers_per_gpu.")
    if len({names_uuid(str(entry)) for entry in found}) > 1:
        raise ValueError("mixes indices with UUIDs, which CUDA cannot. Use one kind.")
    return found


def _exclusions(value: Any) -> tuple[int | str, ...] | None:
    return None if value is None else tuple(dict.fromkeys(_names(value))) or None


def _names(value: Any) -> tuple[int | str, ...]:
    found: list[int | str] = []
    for entry in values.entries(plain(value)):
        if re.fullmatch("[0-9]{1,9}", entry):
            found.append(int(entry))
        elif re.fullmatch("(GPU|MIG|MIG-GPU)-[0-9a-fA-F][0-9a-fA-F/-]*", entry):
            found.append(entry)
        else:
            raise ValueError(
                f"holds {entry!r}, which is neither an index nor a UUID. "
                "Write a list like '0,1' or 'GPU-5b3e,GPU-91c0'."
            )
    return tuple(found)
