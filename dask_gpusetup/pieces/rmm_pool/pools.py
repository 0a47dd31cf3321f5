"""A pool on each of a worker's GPUs. Importing this imports RMM."""

from __future__ import annotations

import functools
import gc
import itertools
import os
import re
import socket
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import rmm
from dask.utils import format_bytes
from distributed import Worker

from dask_gpusetup.compat.monitor import set_metric
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.model.plan import Applied
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.pieces.rmm_pool import displacement, rmm_libraries, rmm_stack
from dask_gpusetup.pieces.rmm_pool.rmm_stack import PoolSpec, Stack
from dask_gpusetup.runtime import cudf_spilling
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.runtime.periodic import periodically
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

_ALIGNMENT = 256
# A pool is refused if libraries leave it less than this fraction of a `MemoryShare`.
_LEAST_OF_SHARE = 1 / 8


def build(
    worker: Worker, slot: Slot, spec: PoolSpec, largest_given: int
) -> list[Stack]:
    """Make a pool on every GPU of the slot, or raise and leave none. In any thread.

    ``largest_given`` is the larger of the sizes that the user gave, or 0.
    """
    memories = WorkerRuntime.of(worker).memories
    # The pool needs the room, and a routed library never uses its own cache again.
    memories[driver.own_ordinal()].release_caches()
    if spec.log_directory:
        spec = spec._replace(log_file=_log_file(spec.log_directory, str(worker.name)))
    stacks: list[Stack] = []
    with ExitStack() as undo:
        # All are built before one is installed, so that no task allocates from a
        # pool that a failure on the next GPU takes away.
        for ordinal, device in zip(driver.own_ordinals(), slot.devices, strict=True):
            memory = memories[ordinal]
            fitted = _within_share(spec, memory, device, largest_given)
            try:
                stacks.append(
                    rmm_stack.build(fitted, device, memory.make_room, ordinal)
                )
            except Exception as error:
                # The traceback's frames keep the half-built pool alive, and the
                # previous pool needs that memory in order to be restored.
                traceback.clear_frames(error.__traceback__)
                raise
            undo.callback(stacks[-1].release)
        undo.pop_all()
    return stacks


def install(
    worker: Worker, stacks: list[Stack], spec: PoolSpec, libraries: Sequence[str] | str
) -> Applied:
    """Put pools from `build` to use, or raise and release them."""
    memories = WorkerRuntime.of(worker).memories
    with ExitStack() as undo:
        for stack in stacks:
            undo.callback(stack.release)
        undo.enter_context(cudf_spilling.configured())
        undo.enter_context(_reporting(worker, stacks))
        for stack in stacks:
            undo.enter_context(rmm_stack.installed(stack))
            if spec.log_directory:
                # RMM buffers its log, and workers end without flushing it.
                name = f"rmm-log-{stack.ordinal}"
                undo.enter_context(periodically(worker, name, stack.flush_log, 1))
        routed = undo.enter_context(rmm_libraries.routing(libraries))
        for stack in stacks:
            memory = memories[stack.ordinal]
            undo.enter_context(displacement.watching(worker, stack, memory))
        return Applied(
            undo=undo.pop_all().close,
            obstacle=functools.partial(_obstacle, stacks),
            status=functools.partial(_status, stacks, routed),
        )


def _within_share(
    spec: PoolSpec, memory: DeviceMemory, device: Device, largest_given: int
) -> PoolSpec:
    """Lower a pool's sizes to what other libraries leave of the `MemoryShare`."""
    if memory.share is None or spec.managed:
        return spec
    held = memory.caps.held(memory.ordinal) if memory.caps else 0
    room = memory.share - held
    room -= room % _ALIGNMENT
    if room < memory.share * _LEAST_OF_SHARE:
        raise SetupError(
            f"libraries outside the pool hold {format_bytes(held)} of this worker's "
            f"share of {format_bytes(memory.share)} on {device}",
            "Release that, or give the pool to the workers as they start",
        )
    if largest_given > room:
        logger.warning(
            "RMMPool asks for %s, and gets the %s that MemoryShare leaves it on %s.",
            *(format_bytes(largest_given), format_bytes(room), device),
        )
    maximum = min(spec.maximum or room, room)
    return spec._replace(size=min(spec.size, room), maximum=maximum)


def _log_file(directory: str, worker_name: str) -> str:
    """Return an unused ``rmm_log_<worker>_<host>_<pid>.txt`` in ``directory``."""
    folder = Path(directory).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    # Hosts may share the directory, and a restarted worker has its old name.
    label = f"{worker_name.rpartition('/')[2]}_{socket.gethostname()}_{os.getpid()}"
    first = f"rmm_log_{re.sub(r'[^A-Za-z0-9_-]', '-', label)}"
    # RMM adds ".dev<N>" to the stem, and would overwrite an earlier pool's log.
    stems = itertools.chain([first], (f"{first}_{n}" for n in itertools.count(2)))
    unused = next(stem for stem in stems if not any(folder.glob(f"{stem}.*")))
    return str(folder / f"{unused}.txt")


@contextmanager
def _reporting(worker: Worker, stacks: list[Stack]) -> Iterator[None]:
    """Within a block, feed Dask's RMM plot from ``stacks``, and quieten RMM's log."""
    metric = worker.metrics.get("rmm")
    # Dask's own metric knows the size of only one kind of pool, on only one GPU.
    set_metric(
        worker,
        "rmm",
        lambda _: {
            "rmm-used": sum(stack.allocated() for stack in stacks),
            "rmm-total": sum(stack.reserved() for stack in stacks),
        },
    )
    # RMM logs an error for each failed attempt, though spilling mends most of them and
    # the rest are raised with the same text. A log that the user has set up is kept.
    level = rmm.get_logging_level()
    if level == rmm.level_enum.info and "RMM_DEBUG_LOG_FILE" not in os.environ:
        rmm.set_logging_level(rmm.level_enum.critical)
    try:
        yield
    finally:
        if rmm.get_logging_level() == rmm.level_enum.critical:
            rmm.set_logging_level(level)
        set_metric(worker, "rmm", metric)


def _obstacle(stacks: list[Stack]) -> str | None:
    if any(stack.allocated() for stack in stacks):
        gc.collect()
    live = sum(stack.allocated() for stack in stacks)
    return f"{format_bytes(live)} in it is still in use" if live else None


def _status(stacks: list[Stack], routed: set[str]) -> dict[str, Any]:
    figures: list[dict[str, Any]] = [
        {
            "reserved": stack.reserved(),
            "allocated": stack.allocated(),
            "maximum": stack.maximum,
            "displaced": stack.displaced_by(),
        }
        for stack in stacks
    ]
    return {
        "reserved": sum(gpu["reserved"] for gpu in figures),
        "allocated": sum(gpu["allocated"] for gpu in figures),
        "maximum": min(filter(None, (s.maximum for s in stacks)), default=None),
        "libraries": sorted(routed),
        "displaced": next((g["displaced"] for g in figures if g["displaced"]), None),
        "by-device": figures,
    }
