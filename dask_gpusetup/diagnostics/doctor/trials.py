"""The doctor's *trials*: really create a context, an RMM pool and a UCX endpoint.

Each runs in a process of its own, so a crash or a hang becomes a finding. The pool is
small, and the configured size is only compared with free memory. On simulated GPUs it
fails unless it has an ``upstream``. UCX sends host memory to its own process, which
shows the transports that it finds, but not that another host can be reached.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from dask.utils import format_bytes

from dask_gpusetup.diagnostics.doctor.child import Child, started
from dask_gpusetup.diagnostics.doctor.host_checks import named
from dask_gpusetup.diagnostics.finding import Finding
from dask_gpusetup.hardware.cuda.nvml import REPAIR_DRIVER
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.inventory import VISIBLE
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.pieces.rmm_pool.piece import RMMPool
from dask_gpusetup.pieces.ucx_config.piece import UCXConfig
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.runtime.plugin import Piece

_IF_SLOW = "On a busy host, raise --timeout. If it hangs, see `nvidia-smi` and `dmesg`"
_POOL_FIX = "Install the extra `cu12` or `cu13` of dask-gpusetup, to match the driver"
_UCX_FIX = (
    "Install the extra `ucx-cu12` or `ucx-cu13` of dask-gpusetup, to match the driver, "
    "and check the UCX_* variables"
)


def run_trials(
    setup: GPUSetup, slots: Sequence[Slot], timeout: float
) -> Iterator[Finding]:
    """Run every trial. ``slots`` covers each GPU once, or is one CPU worker's slot."""
    free: dict[Device, int] = {}
    yield from _contexts(slots, timeout, free)
    working = [s for s in slots if s.device and free.keys() >= set(s.devices)]
    # One after the other, since a GPU may admit only one process.
    if slot := next(iter(working), None):
        pool = setup.get(RMMPool)
        if pool or find_spec("rmm"):
            first = _on(slot, slot.devices[0])
            with _start("pool", first, timeout, pool or RMMPool()) as child:
                yield from _findings_of("pool", child.result(), pool, _POOL_FIX)
        if pool and not pool.managed:
            yield from _check_room(pool, working, free)
    ucx = setup.get(UCXConfig)
    if ucx or find_spec("distributed_ucxx") or find_spec("ucp"):
        with _start("UCX", slot or Slot(), timeout, ucx or UCXConfig()) as child:
            yield from _findings_of("UCX", child.result(), ucx, _UCX_FIX)


def _on(slot: Slot, device: Device) -> Slot:
    """A slot that sees the same GPUs, but computes only on ``device``."""
    peers = tuple(other for other in slot.visible if other != device)
    return replace(slot, device=device, other_devices=(), peers=peers)


def _start(
    trial: str, slot: Slot, timeout: float, piece: Piece | None = None
) -> AbstractContextManager[Child]:
    uuids = [device.uuid for device in slot.visible]
    given = pickle.dumps((piece, slot) if piece else (uuids[0],))
    env = {VISIBLE: ",".join(uuids)}
    return started("trial_program.py", [trial], timeout, env, given)


def _contexts(
    slots: Sequence[Slot], timeout: float, free: dict[Device, int]
) -> Iterator[Finding]:
    """Try every GPU, and note in ``free`` the bytes left on each one that works."""
    with ExitStack() as stack:
        children = {
            device: stack.enter_context(_start("context", _on(slot, device), timeout))
            for slot in slots
            for device in slot.devices
        }
        results = {device: child.result() for device, child in children.items()}
    failures = defaultdict(list)
    for device, result in results.items():
        if "error" in result:
            failures[result["error"], _fix(result, REPAIR_DRIVER)].append(device)
        else:
            free[device] = result["free"]
    for (error, fix), devices in failures.items():
        yield Finding("fault", "context", f"on {named(devices)}, {error}", fix)
    if working := list(free):
        yield Finding("ok", "context", f"bytes went to {named(working)} and back")


def _fix(result: dict[str, Any], otherwise: str) -> str:
    return _IF_SLOW if result.get("slow") else result.get("fix", otherwise)


def _findings_of(
    topic: str, result: dict[str, Any], asked: Piece | None, fix: str
) -> Iterator[Finding]:
    if "error" not in result:
        yield Finding("ok", topic, result["message"])
        for warning in result.get("warnings", ()):
            yield Finding("warning", topic, warning, "Fix that, or drop the transport")
    elif asked:
        message = f"the trial of {asked!r} failed: {result['error']}"
        yield Finding("fault", topic, message, _fix(result, fix))
    else:
        message = f"the settings ask for none, but a trial failed: {result['error']}"
        yield Finding("warning", topic, message, _fix(result, fix))


def _check_room(
    pool: RMMPool, slots: Sequence[Slot], free: dict[Device, int]
) -> Iterator[Finding]:
    """Check that the pool would fit. Building it could starve running workers."""
    for slot, device in ((s, d) for s in slots for d in s.devices):
        size, nbytes = pool.plan(slot).figures["size"], free[device]
        if size * slot.workers_per_gpu > nbytes and not device.unified_memory:
            yield Finding(
                "fault" if size > nbytes else "warning",
                "pool",
                f"{named([device])} has {format_bytes(nbytes)} free, too little "
                f"for {slot.workers_per_gpu} new pool(s) of {format_bytes(size)}",
                "Lower --rmm-pool-size, or free the GPU: `nvidia-smi` shows who has it",
            )
