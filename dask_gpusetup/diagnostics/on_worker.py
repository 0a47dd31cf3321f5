"""Make a worker's set-up visible: to reports, the dashboard and Prometheus."""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from dask_gpusetup.compat.monitor import set_metric
from dask_gpusetup.diagnostics import usage
from dask_gpusetup.diagnostics.spill_wait import SpillWait
from dask_gpusetup.diagnostics.worker_facts import NAME, as_json, read_facts
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.hardware.cuda.survey import in_thread
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import find_faults
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime


def publish(runtime: WorkerRuntime) -> None:
    """Call this once for each worker. Its tasks pay nothing: all is read on demand."""
    worker = runtime.worker
    waits = SpillWait()
    # With this handler the worker answers a report without being sent code.
    worker.handlers[NAME] = lambda: _answer(runtime, waits)
    set_metric(worker, NAME, lambda _: _heartbeat(runtime, waits))
    runtime.on_close.callback(worker.handlers.pop, NAME)
    runtime.on_close.callback(set_metric, worker, NAME, None)
    # This is optional, but where it is installed Dask imports it in any case.
    if find_spec("prometheus_client"):
        from dask_gpusetup.diagnostics import metrics

        shown = metrics.register().runtimes
        shown.append(runtime)
        runtime.on_close.callback(shown.remove, runtime)


async def _answer(runtime: WorkerRuntime, waits: SpillWait) -> str:
    devices = runtime.slot.devices if runtime.slot else ()
    # Start this first, to overlap the rest: the kernel lists locks only after a wait.
    name = "+".join(device.uuid for device in devices)
    reading = in_thread(name, _read_host, devices) if devices else None
    facts = await read_facts(runtime.worker)
    facts["spill-wait"] = waits.recent(time.monotonic())
    if reading:
        read = await asyncio.wrap_future(reading)
        others = facts["other-gpus"] = facts["other-gpus"] or [{} for _ in devices[1:]]
        gpus = zip((facts, *others), read, usage.caps(runtime), strict=False)
        for gpu, of_host, cap in gpus:
            gpu |= of_host | {"cap": cap}
    return as_json(facts)


def _read_host(devices: Sequence[Device]) -> list[dict[str, Any]]:
    """Return, for each GPU, the part that each claimant holds, and the card's fault."""
    # Imported here, since it works only on Linux.
    from dask_gpusetup.hardware.claims import claims_directory, shares_by_device

    found: dict[Device, dict[str, Any]] = {device: {} for device in devices}
    with suppress(SetupError):
        for device, shares in shares_by_device(devices, claims_directory()).items():
            found[device]["claims"] = shares
    with suppress(SetupError, ConfigError):
        for device, fault in find_faults(devices).items():
            found[device]["gpu-fault"] = fault._asdict()
    return list(found.values())


def _heartbeat(runtime: WorkerRuntime, waits: SpillWait) -> dict[str, Any]:
    """Return enough for the plots, and to place a worker that no longer answers."""
    gpus = [
        {"index": device.index, "uuid": device.uuid, "model": device.name}
        for device in (runtime.slot.devices if runtime.slot else ())
    ]
    pieces = usage.memory_pieces(runtime)
    traffic = usage.spill_traffic(pieces)
    waited = usage.status_of(pieces, usage.SPILL).get("wait-seconds", 0)
    waits.note(time.monotonic(), waited, runtime.worker.state.executing_count)
    return {
        "hostname": socket.gethostname(),
        "gpu": gpus[0] if gpus else None,
        "gpus": gpus,
        "memory": usage.bytes_by_tier(pieces),
        "limit": usage.device_limit(pieces),
        "moved": traffic and {way: traffic[way]["bytes"] for way in traffic},
    }
