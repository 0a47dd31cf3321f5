"""How far the process's use of PyTorch, RMM, JAX and TensorFlow rises during a task.

The peaks of JAX and TensorFlow cannot be reset, so their temporaries are seen only in a
task that sets a new peak for the process.
"""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from dask_gpusetup.runtime.allocators.jax import JAX
from dask_gpusetup.runtime.allocators.rmm import layers
from dask_gpusetup.runtime.allocators.tensorflow import TensorFlow
from dask_gpusetup.runtime.allocators.torch import PyTorch

#: The bytes in use, and the most that were since the last reading.
Reading = tuple[int, int]
#: In ``torch._C``: the functions that read PyTorch's statistics, and reset their peaks.
_TORCH_FUNCTIONS = (
    ("_cuda_memoryStats", "_cuda_resetPeakMemoryStats"),
    ("_accelerator_getDeviceStats", "_accelerator_resetPeakStats"),
)


class Rise:
    """By library and GPU ordinal: the bytes at a task's start, and the most since."""

    def __init__(self, ordinals: Sequence[int]) -> None:
        self.ordinals = ordinals
        self.start: dict[tuple[str, int], int] = {}
        self.most: dict[tuple[str, int], int] = {}


class HighWater:
    """Reads the libraries' peaks, for all running tasks.

    A reading resets a library's peak, so it is added to every running task's `Rise`.
    It may wait for an allocator's lock, so only tasks' threads take readings.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._rises: set[Rise] = set()
        self._torch: _TorchMark | None = None
        #: The last peaks of JAX and TensorFlow, which cannot be reset.
        self._lifetime: dict[tuple[str, int], int] = {}
        self._readers: dict[str, Callable[[int], Reading | None]] = {
            "torch": self._read_torch,
            "rmm": self._read_rmm,
            "jax": self._read_jax,
            "tensorflow": self._read_tensorflow,
        }

    def begin(self, rise: Rise) -> None:
        with self._lock:
            rise.start = self._read(rise.ordinals)
            self._rises.add(rise)

    def end(self, rise: Rise) -> dict[int, int]:
        """Return the rise on each GPU where there was one, summed over libraries."""
        with self._lock:
            self._read(rise.ordinals)
            self._rises.discard(rise)
        risen: dict[int, int] = defaultdict(int)
        for place, most in rise.most.items():
            if (nbytes := most - rise.start.get(place, 0)) > 0:
                risen[place[1]] += nbytes
        return risen

    @contextmanager
    def leaving_out(self, rise: Rise) -> Iterator[None]:
        """Do not count for ``rise`` what is allocated or freed within a block."""
        with self._lock:
            before = self._read(rise.ordinals)
            self._rises.discard(rise)
        try:
            yield
        finally:
            with self._lock:
                for place, used in self._read(rise.ordinals).items():
                    change = used - before.get(place, 0)
                    rise.start[place] = rise.start.get(place, 0) + change
                    rise.most[place] = rise.most.get(place, 0) + change
                self._rises.add(rise)

    def close(self) -> None:
        if torch := self._torch:
            self._torch = None
            torch.undo.close()

    def _read(self, ordinals: Sequence[int]) -> dict[tuple[str, int], int]:
        used = {}
        for library, read in self._readers.items():
            for ordinal in ordinals if library in sys.modules else ():
                # A library may be half imported, or unable to use the GPU.
                with suppress(Exception):
                    if reading := read(ordinal):
                        used[place := (library, ordinal)], most = reading
                        for rise in self._rises:
                            rise.most[place] = max(rise.most.get(place, 0), most)
        return used

    def _read_torch(self, ordinal: int) -> Reading | None:
        torch = PyTorch()
        if not torch.api.cuda.is_initialized() or torch.uses_other_allocator():
            return None
        self._torch = self._torch or _TorchMark(torch.api._C)
        return self._torch.read(ordinal)

    def _read_rmm(self, ordinal: int) -> Reading | None:
        for layer in layers(sys.modules["rmm"].mr.get_per_device_resource(ordinal)):
            if read := getattr(type(layer), "read_high_water", None):
                reading: Reading = read(layer)
                return reading
        return None

    def _read_jax(self, ordinal: int) -> Reading | None:
        jax = JAX()
        for device in (
            jax.api.local_devices(backend="cuda") if jax.has_started() else ()
        ):
            if device.local_hardware_id == ordinal:
                stats = device.memory_stats()
                used, peak = stats["bytes_in_use"], stats["peak_bytes_in_use"]
                return self._if_higher(("jax", ordinal), used, peak)
        return None

    def _read_tensorflow(self, ordinal: int) -> Reading | None:
        if not (tensorflow := TensorFlow()).has_started():
            return None
        config = tensorflow.api.config
        gpu = config.list_physical_devices("GPU")[ordinal]
        name = f"GPU:{config.get_visible_devices('GPU').index(gpu)}"
        info = config.experimental.get_memory_info(name)
        return self._if_higher(("tensorflow", ordinal), info["current"], info["peak"])

    def _if_higher(self, place: tuple[str, int], used: int, peak: int) -> Reading:
        """Use a peak that cannot be reset only if it rose since the last reading."""
        has_risen = peak > self._lifetime.get(place, 0)
        self._lifetime[place] = peak
        return used, peak if has_risen else used


class _TorchMark:
    """Resets PyTorch's peaks, unseen by the user's code.

    PyTorch has one set of peaks, which programs read and reset too. So what our resets
    erase is put back into their readings, and what theirs erase into ours.
    """

    def __init__(self, native: Any) -> None:
        self._lock = threading.RLock()
        self._stats, self._reset = (getattr(native, n) for n in _TORCH_FUNCTIONS[0])
        #: By GPU, the statistics that have the user's peaks up to our last reset.
        self._users: dict[int, Any] = {}
        #: By GPU, our peak up to the user's last reset.
        self._ours: dict[int, int] = {}
        self.undo = ExitStack()
        wrappers = self._users_stats, self._users_reset
        for names in _TORCH_FUNCTIONS:
            for name, wrapper in zip(names, wrappers, strict=True):
                if original := getattr(native, name, None):
                    setattr(native, name, partial(wrapper, original))
                    self.undo.callback(setattr, native, name, original)

    def read(self, ordinal: int) -> Reading:
        with self._lock:
            stats = self._stats(ordinal)
            self._reset(ordinal)
            allocated = stats["allocated_bytes"]["all"]
            most = max(allocated["peak"], self._ours.pop(ordinal, 0))
            self._users[ordinal] = _raise_peaks(stats, self._users.get(ordinal))
            return allocated["current"], most

    def _users_stats(self, original: Callable[[int], Any], ordinal: int) -> Any:
        with self._lock:
            return _raise_peaks(original(ordinal), self._users.get(ordinal))

    def _users_reset(self, original: Callable[[int], Any], ordinal: int) -> Any:
        with self._lock:
            with suppress(Exception):  # The user's own call says what is wrong.
                peak = self._stats(ordinal)["allocated_bytes"]["all"]["peak"]
                self._ours[ordinal] = max(peak, self._ours.get(ordinal, 0))
            self._users.pop(ordinal, None)
            return original(ordinal)


def _raise_peaks(stats: Any, earlier: Any) -> Any:
    """Raise each ``peak`` in nested statistics to that at its place in ``earlier``."""
    if earlier and "peak" in stats:
        stats["peak"] = max(stats["peak"], earlier["peak"])
    elif earlier:
        for name, part in stats.items():
            if type(part) is dict:
                _raise_peaks(part, earlier.get(name))
    return stats
