"""What a worker says about itself.

A worker without a set-up is sent this file as text, so nothing here may need this
package, or a library that Dask does not need. Nothing here starts CUDA.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import ctypes
import json
import os
import socket
import sys
import threading
import uuid
from collections.abc import Callable
from typing import Any

import dask

#: The name of the heartbeat metric, and of the handler, of a worker with a set-up.
NAME = "gpusetup"
_LONGEST_TEXT = 200
_SURVEY_THREAD = "gpusetup-survey"


def publish_facts(worker: Any, heartbeat: Callable[[], Any]) -> None:
    """Add to the worker's heartbeats, and let it answer without being sent code."""

    async def answer() -> str:
        return await describe(worker)

    worker.handlers[NAME] = answer
    # A new dict: a heartbeat awaits while it loops over the old one.
    worker.metrics = {**worker.metrics, NAME: lambda _: heartbeat()}


async def describe(dask_worker: Any) -> str:
    """The facts as JSON, which the scheduler can pass on without unpickling them."""
    record = dask_worker.extensions.get("gpusetup")
    facts = {
        "hostname": socket.gethostname(),
        "pid": os.getpid(),
        "group": os.environ.get("GPUSETUP_GROUP"),
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "cpus": sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else [],
        "cuda": _started_on(),
        "transports": _transports(dask_worker),
        "dask": _dask_settings(dask_worker),
        "plugins": _other_plugins(dask_worker),
        "record": None,
        "record-error": None,
    }
    try:
        facts["record"] = record and record.describe()
    except Exception as error:
        facts["record-error"] = f"{type(error).__name__}: {error}"
    facts["host-gpus"] = await _survey()
    return json.dumps(facts, default=_plain, skipkeys=True)


def _plain(value: object) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if hasattr(value, "items"):
        return dict(value.items())
    return repr(value)[:_LONGEST_TEXT]


def _started_on() -> dict[str, Any] | None:
    """The device that CUDA computes on in this process, if it has started."""
    ours = sys.modules.get("dask_gpusetup.hardware.cuda.driver")
    own = ours.own_ordinal() if ours else 0
    count, found = ctypes.c_int(), ctypes.create_string_buffer(16)
    try:
        cuda = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        if cuda.cuDeviceGetCount(ctypes.byref(count)):
            return None
        # The user's code may have picked another device than the first by itself.
        candidates = (own, *range(count.value))
        ordinal = next((n for n in candidates if _has_context(cuda, n)), own)
        if cuda.cuDeviceGetUuid_v2(found, _device(cuda, ordinal)):
            return None
    except (OSError, AttributeError):
        return None
    return {"uuid": str(uuid.UUID(bytes=found.raw)), "ordinal": ordinal}


def _device(cuda: ctypes.CDLL, ordinal: int) -> ctypes.c_int:
    device = ctypes.c_int(-1)
    cuda.cuDeviceGet(ctypes.byref(device), ordinal)
    return device


def _has_context(cuda: ctypes.CDLL, ordinal: int) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    cuda.cuDevicePrimaryCtxGetState(
        _device(cuda, ordinal), ctypes.byref(flags), ctypes.byref(active)
    )
    return bool(active.value)


def _transports(worker: Any) -> list[str]:
    protocol = worker.address.partition("://")[0]
    library = sys.modules.get("ucxx") or sys.modules.get("ucp")
    if protocol.startswith("ucx") and library:
        return [
            f"{protocol}:{name}" for name in sorted(library.get_active_transports())
        ]
    return [protocol]


def _dask_settings(worker: Any) -> dict[str, Any]:
    manager = worker.memory_manager
    settings = {
        "memory-limit": manager.memory_limit,
        "memory-target": manager.memory_target_fraction,
        "memory-spill": manager.memory_spill_fraction,
        "memory-pause": manager.memory_pause_fraction,
        "comm-timeouts": dask.config.get("distributed.comm.timeouts"),
    }
    # On dask-cuda's workers.
    if limit := getattr(getattr(worker.data, "device_buffer", None), "n", None):
        settings["device-memory-limit"] = limit
    return settings


def _other_plugins(worker: Any) -> dict[str, Any]:
    """Plugins by class, with the settings of dask-cuda's. Others' may hold secrets."""
    found = {}
    for plugin in worker.plugins.values():
        kind = type(plugin)
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        if "dask_gpusetup" not in packages:
            settings = vars(plugin) if "dask_cuda" in packages else {}
            found[kind.__name__] = {
                name: value
                for name, value in settings.items()
                if not name.startswith("_")
            }
    return found


class _Survey(threading.Thread):
    """`_host_gpus` in a thread, since a wedged GPU blocks NVML for good."""

    def __init__(self) -> None:
        super().__init__(name=_SURVEY_THREAD, daemon=True)
        self.answer: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self.answer.set_running_or_notify_cancel()

    def run(self) -> None:
        try:
            self.answer.set_result(_host_gpus())
        except Exception as error:
            self.answer.set_exception(error)


def _survey() -> asyncio.Future[Any]:
    # One that hangs must not be joined by another for each report. It is found by
    # name, since this module's globals are new each time that it is sent as text.
    running: list[Any] = [t for t in threading.enumerate() if t.name == _SURVEY_THREAD]
    if not running:
        running = [_Survey()]
        running[0].start()
    return asyncio.wrap_future(running[0].answer)


def _host_gpus() -> list[dict[str, Any]]:
    try:
        import pynvml
    except ImportError:
        return []

    def ask(query: str, *args: Any) -> Any:
        try:
            return getattr(pynvml, f"nvml{query}")(*args)
        # On WSL2, driver 555 gives names that are not text.
        except (pynvml.NVMLError, AttributeError, UnicodeDecodeError):
            return None

    def read(index: int, handle: Any) -> dict[str, Any]:
        memory = ask("DeviceGetMemoryInfo", handle)
        return {
            "index": index,
            "uuid": ask("DeviceGetUUID", handle),
            "model": ask("DeviceGetName", handle) or "",
            "total": memory and memory.total,
            "used": memory and memory.used,
            "busy": bool(ask("DeviceGetComputeRunningProcesses", handle)),
        }

    ask("Init")
    found = []
    for index in range(ask("DeviceGetCount") or 0):
        if (card := ask("DeviceGetHandleByIndex", index)) is None:
            continue
        handles = [card]
        if (ask("DeviceGetMigMode", card) or [0])[0]:
            places = range(ask("DeviceGetMaxMigDeviceCount", card) or 0)
            handles = [ask("DeviceGetMigDeviceHandleByIndex", card, p) for p in places]
        found += [read(index, handle) for handle in handles if handle is not None]
    ask("Shutdown")
    return [gpu for gpu in found if isinstance(gpu["uuid"], str)]
