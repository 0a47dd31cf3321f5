"""What a report reads from the driver and NVML, without starting CUDA.

This travels as source to workers that have neither this package nor its dependencies,
which is why it cannot use `driver` and `nvml`.
"""

from __future__ import annotations

import ctypes
import os
import sys
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from dask_gpusetup.hardware.threads import in_daemon_thread

# After one of these errors, a context fails every call until its process ends.
_FATAL = {214, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 999}
_CAPTURE_MODE_RELAXED = 2
_latest: dict[str, Future[Any]] = {}
#: By index, what each card was last seen as. A lost one no longer tells its UUID.
_seen: dict[int, list[dict[str, Any]]] = {}
#: The readings of a GPU that cannot be asked.
UNREAD: dict[str, Any] = {"total": None, "used": None, "busy": False, "processes": []}


def in_thread(name: str, read: Callable[..., Any], *args: Any) -> Future[Any]:
    """Call ``read`` in a thread, since a wedged GPU blocks the driver for good.

    While one call is under way it is shared, so that stuck threads do not pile up.
    """
    if name not in _latest or _latest[name].done():
        _latest[name] = in_daemon_thread(name, lambda: read(*args))
    return _latest[name]


def devices_in_use() -> list[dict[str, Any]]:
    """Return the devices that CUDA computes on in this process, if it has started."""
    ours = sys.modules.get("dask_gpusetup.hardware.cuda.driver")
    own = list(ours.own_ordinals()) if ours else [0]
    count, found = ctypes.c_int(), []
    try:
        cuda = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        if cuda.cuDeviceGetCount(ctypes.byref(count)):
            return []
        # The user's code may have picked another device than its own by itself.
        candidates = (*own, *range(count.value))
        used = next((n for n in candidates if _has_context(cuda, n)), own[0])
        for ordinal in own if used in own else [used, *own[1:]]:
            raw = ctypes.create_string_buffer(16)
            if cuda.cuDeviceGetUuid_v2(raw, _device(cuda, ordinal)):
                return []
            found.append({"uuid": str(uuid.UUID(bytes=raw.raw)), "ordinal": ordinal})
    except (OSError, AttributeError):
        return []
    return found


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


def context_state(ordinal: int) -> str:
    """Return "alive", "absent", or the name of the error that has killed the context.

    Call it in a thread of its own, whose capture mode it changes. It creates no context
    and does not synchronise, so it disturbs no kernel and no graph capture.
    """
    cuda = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    if not _has_context(cuda, ordinal):
        return "absent"
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    device, context = _device(cuda, ordinal), ctypes.c_void_p()
    if not (error := cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        error = cuda.cuCtxSetCurrent(context) or cuda.cuMemGetInfo_v2(
            ctypes.byref(free), ctypes.byref(total)
        )
        cuda.cuCtxSetCurrent(None)
        cuda.cuDevicePrimaryCtxRelease_v2(device)
    if error not in _FATAL:
        return "alive"
    name = ctypes.c_char_p()
    cuda.cuGetErrorName(error, ctypes.byref(name))
    return name.value.decode() if name.value else f"CUDA error {error}"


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
        processes = ask("DeviceGetComputeRunningProcesses", handle) or []
        return {
            "index": index,
            "uuid": ask("DeviceGetUUID", handle),
            "model": ask("DeviceGetName", handle) or "",
            "total": memory and memory.total,
            "used": memory and memory.used,
            "busy": bool(processes),
            "processes": [_process(p.pid, p.usedGpuMemory) for p in processes],
        }

    ask("Init")
    found = []
    for index in range(ask("DeviceGetCount") or 0):
        card = ask("DeviceGetHandleByIndex", index)
        if card is None or ask("DeviceGetUUID", card) is None:
            found += [gpu | UNREAD for gpu in _seen.get(index, ())]
            continue
        handles = [card]
        if (ask("DeviceGetMigMode", card) or [0])[0]:
            places = range(ask("DeviceGetMaxMigDeviceCount", card) or 0)
            handles = [ask("DeviceGetMigDeviceHandleByIndex", card, p) for p in places]
        _seen[index] = [read(index, handle) for handle in handles if handle is not None]
        found += [gpu.copy() for gpu in _seen[index]]
    ask("Shutdown")
    return [gpu for gpu in found if isinstance(gpu["uuid"], str)]


def children_with_cuda() -> list[int]:
    """Return the PIDs of this process's descendants that have loaded the driver."""
    found = []
    with suppress(psutil.Error):
        for child in psutil.Process().children(recursive=True):
            with suppress(OSError):
                if b"/libcuda." in Path(f"/proc/{child.pid}/maps").read_bytes():
                    found.append(child.pid)
    return found


def _process(pid: int, nbytes: int | None) -> dict[str, Any]:
    """Describe a process, as far as this user and this container may see it."""
    found: dict[str, Any] = {"pid": pid, "bytes": nbytes, "name": None}
    with suppress(OSError):
        found["name"] = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return found | {"dask-worker": _is_dask_worker(pid)}


def _is_dask_worker(pid: int) -> bool:
    # Every worker, however it was started, keeps a lock on its scratch directory.
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                name = os.path.basename(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
                if "worker-" in name and name.endswith(".dirlock"):
                    return True
    return False
