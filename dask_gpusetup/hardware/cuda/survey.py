"""What a report reads from the driver and NVML, without starting CUDA.

This travels as source to workers that have neither this package nor its dependencies,
which is why it cannot use `driver` and `nvml`.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import uuid
from concurrent.futures import Future
from typing import Any

_latest: Future[Any] | None = None


def device_in_use() -> dict[str, Any] | None:
    """Return the device that CUDA computes on in this process, if it has started."""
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


def survey_gpus() -> Future[Any]:
    """Call `read_gpus` in a thread, since a wedged GPU blocks NVML for good.

    While one call is under way it is shared, so that stuck threads do not pile up.
    """
    global _latest

    def run(answer: Future[Any]) -> None:
        try:
            answer.set_result(read_gpus())
        except Exception as error:
            answer.set_exception(error)

    if _latest is None or _latest.done():
        _latest = Future()
        _latest.set_running_or_notify_cancel()
        name = "gpusetup-survey"
        threading.Thread(target=run, args=[_latest], name=name, daemon=True).start()
    return _latest


def read_gpus() -> list[dict[str, Any]]:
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
