"""Create and control the mapped file that holds a simulated machine's state."""

import ctypes
import functools
import os
import weakref
from collections.abc import Iterable
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_gpusetup.testing._build import CONTROL_LIBRARY, libraries
from dask_gpusetup.testing._gpu import (
    COMPUTE_MODES,
    SimulatedGPU,
    instance_name,
    to_bytes,
)

MACHINE_VARIABLE = "GPUSETUP_SIMULATED_MACHINE"

# The result and the arguments of each function in control.c.
_NAME_UUID_MEMORY = [c_char_p, c_char_p, c_uint64]
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "create": (c_void_p, [c_char_p, c_bool, c_bool, c_uint64, c_char_p, c_char_p]),
    "close": (None, [c_void_p]),
    "add_gpu": (
        None,
        [
            c_void_p,
            *_NAME_UUID_MEMORY,
            c_double,
            c_int,
            c_bool,
            c_bool,
            c_bool,
            c_bool,
            c_uint64,
            c_uint64,
            c_uint64,
            c_void_p,
            c_int,
        ],
    ),
    "connect_gpu": (None, [c_void_p, c_int, c_void_p, c_int]),
    "add_instance": (None, [c_void_p, *_NAME_UUID_MEMORY]),
    "used_memory": (c_uint64, [c_void_p, c_int]),
    "lose_gpu": (None, [c_void_p, c_int, c_bool]),
    "raise_xid": (None, [c_void_p, c_int, c_int, c_int, c_bool]),
    "damage_memory": (None, [c_void_p, c_int, c_bool]),
    "reset_gpu": (None, [c_void_p, c_int]),
    "copies": (None, [c_void_p, c_int, POINTER(c_uint64), POINTER(c_uint64)]),
    "reset_copies": (None, [c_void_p]),
}


@dataclass(frozen=True)
class Copies:
    """How many copies were made in each direction, and of how many bytes."""

    to_host: int = 0
    to_device: int = 0
    on_device: int = 0
    bytes_to_host: int = 0
    bytes_to_device: int = 0


@functools.cache
def _control() -> ctypes.CDLL:
    library = ctypes.CDLL(str(libraries() / CONTROL_LIBRARY), use_errno=True)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, f"control_{name}")
        function.restype, function.argtypes = result, arguments
    return library


class Machine:
    """A new machine file. It stays mapped for as long as this object lives."""

    def __init__(
        self,
        path: Path,
        *,
        nvml: bool,
        broken: bool,
        pinned_limit: int | None,
        unsupported: Iterable[str],
        hanging: Iterable[str],
    ) -> None:
        self._handle = _control().control_create(
            bytes(path),
            nvml,
            broken,
            2**64 - 1 if pinned_limit is None else pinned_limit,
            ",".join(unsupported).encode(),
            ",".join(hanging).encode(),
        )
        if not self._handle:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code), str(path))
        weakref.finalize(self, _control().control_close, self._handle).atexit = False

    def add_gpu(self, gpu: SimulatedGPU, uuid: str, mig_uuids: list[str]) -> None:
        cpus = range(os.cpu_count() or 1) if gpu.cpus is None else gpu.cpus
        _control().control_add_gpu(
            self._handle,
            os.fsencode(gpu.name),
            uuid.encode(),
            to_bytes("memory", gpu.memory),
            gpu.speed,
            COMPUTE_MODES[gpu.compute_mode],
            gpu.unified_memory,
            gpu.nvlink,
            gpu.instances_only,
            gpu.display,
            0 if gpu.copy_rate is None else to_bytes("copy_rate", gpu.copy_rate),
            0 if gpu.pin_rate is None else to_bytes("pin_rate", gpu.pin_rate),
            to_bytes("context_memory", gpu.context_memory, minimum=0),
            (c_int * len(cpus))(*cpus),
            len(cpus),
        )
        island = (0 if gpu.nvlink else -1) if gpu.island is None else gpu.island
        pcie = (c_int * len(gpu.pcie))(*gpu.pcie)
        _control().control_connect_gpu(self._handle, island, pcie, len(pcie))
        for size, mig_uuid in zip(gpu.mig, mig_uuids, strict=True):
            memory = to_bytes("mig", size)
            name = instance_name(gpu, memory)
            _control().control_add_instance(
                self._handle, name.encode(), mig_uuid.encode(), memory
            )

    def used_memory(self, gpu_index: int) -> int:
        return int(_control().control_used_memory(self._handle, gpu_index))

    def lose_gpu(self, gpu_index: int, unexplained: bool) -> None:
        _control().control_lose_gpu(self._handle, gpu_index, unexplained)

    def raise_xid(self, gpu_index: int, instance: int, xid: int, reset: bool) -> None:
        _control().control_raise_xid(self._handle, gpu_index, instance, xid, reset)

    def damage_memory(self, gpu_index: int, remap_fails: bool, contained: bool) -> None:
        _control().control_damage_memory(
            self._handle, gpu_index, remap_fails, contained
        )

    def reset_gpu(self, gpu_index: int) -> None:
        _control().control_reset_gpu(self._handle, gpu_index)

    def copies(self, pid: int | None) -> Copies:
        counts, sizes = (c_uint64 * 3)(), (c_uint64 * 3)()
        _control().control_copies(self._handle, pid or 0, counts, sizes)
        return Copies(counts[0], counts[1], counts[2], sizes[0], sizes[1])

    def reset_copies(self) -> None:
        _control().control_reset_copies(self._handle)
