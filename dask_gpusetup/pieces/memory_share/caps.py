"""Divide a worker's share of its GPUs among its pool and its libraries."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from dask.utils import format_bytes

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.pieces.memory_share.sizing import GPU
from dask_gpusetup.runtime import allocators
from dask_gpusetup.runtime.allocators import cupy_hooks
from dask_gpusetup.runtime.allocators.allocator import Usage
from dask_gpusetup.runtime.allocators.capping import Cappable, StartingCap
from dask_gpusetup.runtime.allocators.cupy import CuPy
from dask_gpusetup.runtime.allocators.jax import JAX
from dask_gpusetup.runtime.allocators.tensorflow import TensorFlow
from dask_gpusetup.runtime.allocators.torch import PyTorch
from dask_gpusetup.runtime.gate import Gate, TaskHooks, Ticket
from dask_gpusetup.runtime.import_hook import on_import

LIBRARIES = (PyTorch, CuPy, JAX, TensorFlow)
# To some libraries a cap of zero is no cap.
_LEAST_CAP = 512
# Of the share. CuPy's cache is emptied above this, and a cap below it gets a warning.
_SMALL = 1 / 8


class Caps:
    """Caps each library at the share, less the pool's maximum and what others hold.

    No library knows of another's cap, so the caps are set anew before each task, as a
    library starts, and as CuPy's pool changes. Any thread may call the methods.
    """

    def __init__(self, gpus: Mapping[int, GPU]) -> None:
        self._gpus = gpus
        totals = {ordinal: gpu.total for ordinal, gpu in gpus.items()}
        self._libraries = [kind(totals) for kind in LIBRARIES]
        self._torch, self._cupy = self._libraries[:2]
        #: Its ``undo`` is an `ExitStack` that closes as the thread's task ends. It is
        #: None outside a task, and once the hook on CuPy's frees has been added to it.
        self._task = threading.local()
        #: The libraries that are imported and can take a cap.
        self._ready: list[Cappable] = []
        #: By library, why its cap could not be set.
        self._errors: dict[Cappable, str] = {}
        self._lock = threading.RLock()
        self._is_over = False

    @contextmanager
    def enforced(self, gate: Gate) -> Iterator[None]:
        """Cap within a block. If it is too late, raise `SetupError` and do nothing."""
        self._check_in_time()
        with ExitStack() as undo:
            undo.callback(self._lift)
            for gpu in self._gpus.values():
                gpu.memory.share, gpu.memory.caps = gpu.share, self
            for library in self._libraries:
                # Its own stack, since an import adds to it long after this line.
                attached = undo.enter_context(ExitStack())
                attach = functools.partial(self._attach, library, attached)
                undo.enter_context(on_import(library.module, attach))
            hooks = TaskHooks(on_thread=self._run_task)
            undo.enter_context(gate.hooked(Stage.POOL, hooks))
            yield

    def _check_in_time(self) -> None:
        for gpu in self._gpus.values():
            pool = gpu.memory.pool
            if pool and not pool.managed and (pool.maximum or gpu.total) > gpu.share:
                raise SetupError(
                    f"the worker's RMM pool may grow to "
                    f"{format_bytes(pool.maximum or gpu.total)}, which is more than "
                    f"the share of {format_bytes(gpu.share)}",
                    "Unregister the pool and register both together, or give the "
                    "pool a maximum within the share",
                )
        for library in self._libraries:
            reason = None
            if sys.modules.get(library.module) is not None:
                with self._reporting(library):
                    reason = self._why_too_late(library)
            if reason:
                raise SetupError(
                    f"it comes too late: {library.title} {reason}",
                    "Give it to the workers as they start, or register "
                    "setup.nanny_plugin()",
                )

    def _why_too_late(self, library: Cappable) -> str | None:
        if not library.has_started() or library.uses_other_allocator():
            return None
        for ordinal in self._gpus:
            if library.has_user_cap(ordinal):
                continue
            if library.reads_cap_once:
                return "has started on the GPU, and takes a cap only before that"
            room = self._room(ordinal)
            if library.held(ordinal).reserved > room:
                self._release_caches()
            if (held := library.held(ordinal).reserved) > room:
                return (
                    f"holds {format_bytes(held)} already, and would be capped at "
                    f"{format_bytes(room)}"
                )
        return None

    def _attach(self, library: Cappable, undo: ExitStack) -> None:
        with self._reporting(library):
            if isinstance(library, StartingCap):
                library.settle = self._release_caches
            elif library is self._cupy:
                from dask_gpusetup.pieces.memory_share.cupy_watch import Growth

                hook = functools.partial(self._allocate, Growth(self._may_grow))
                # Position 1 is inside SpillPolicy's hook, so a refusal causes spilling.
                undo.enter_context(cupy_hooks.hooked(1, hook))
            library.attach(functools.partial(self._on_ready, library), undo)
        self._require_cap(library)

    def _require_cap(self, library: Cappable) -> None:
        """Fail the import, or the first use of the GPU, of a library with no cap."""
        error = self._errors.get(library)
        # CuPy refuses one only if it cannot use the GPU, and Dask itself imports CuPy.
        if error and not library.caps and not isinstance(library, CuPy):
            with self._lock, suppress(ValueError):
                self._ready.remove(library)
            raise SetupError(
                f"MemoryShare cannot cap {library.title} ({error}), which could then "
                "take the memory of other workers",
                f"Install another version of {library.title}, or remove MemoryShare "
                "and set a cap of your own",
            )

    def _on_ready(self, library: Cappable) -> None:
        with self._lock:
            if self._is_over:  # PyTorch's queue of calls cannot be withdrawn from.
                return
            self._ready.append(library)
            # Keep our lock throughout. The caller holds the library's import or start
            # lock, so a thread that took ours in between would deadlock with it.
            self._make_room()
            # An idle cache would lower JAX's or TensorFlow's cap for good.
            if len(self._ready) > 1:
                self._release_caches()
        self._require_cap(library)
        for ordinal, cap in library.caps.copy().items():
            share = self._gpus[ordinal].share
            # CuPy may yet be routed to the pool, or never be used.
            will_allocate = library.reads_cap_once or isinstance(library, PyTorch)
            if will_allocate and cap < share * _SMALL:
                logger.warning(
                    "%s would get only %s of this worker's share of %s. Lower "
                    "RMMPool's maximum, or cap the other libraries in the worker.",
                    *(library.title, format_bytes(cap), format_bytes(share)),
                )
                break

    def _run_task(self, call: Callable[[], Any], ticket: Ticket | None) -> Any:
        cupy_hooks.renew()
        with ExitStack() as self._task.undo:
            try:
                self._make_room()
                return call()
            finally:
                self._task.undo = None

    def _make_room(self) -> None:
        """Adjust the caps, and keep CuPy's cache from crowding PyTorch out."""
        self.adjust()
        if self._torch not in self._ready or self._cupy not in self._ready:
            return
        self._trim_cupy()
        if undo := getattr(self._task, "undo", None):
            from dask_gpusetup.pieces.memory_share.cupy_watch import Frees

            self._task.undo = None
            step = min(gpu.share for gpu in self._gpus.values()) * _SMALL / 2
            undo.enter_context(Frees(step, self._trim_cupy).watching())

    def _trim_cupy(self) -> None:
        # Not under the lock of `adjust`, since freeing may wait for the GPU.
        with self._reporting(self._cupy):
            for ordinal, gpu in self._gpus.items():
                if self._cupy.held(ordinal).idle > gpu.share * _SMALL:
                    with driver.current_context(ordinal):
                        self._cupy.release()
                    self.adjust()

    def _allocate(self, growth: Any, allocate: cupy_hooks.Allocate, nbytes: int) -> Any:
        """Make one of CuPy's allocations."""
        if len(self._ready) < 2 or self._cupy.uses_other_allocator():
            return allocate(nbytes)
        with growth:
            try:
                return allocate(nbytes)
            except MemoryError:
                # Another library may have freed memory since the caps were set.
                before = self._cupy.caps.copy()
                self.adjust()
                if self._cupy.caps == before:
                    raise
            return allocate(nbytes)

    def _may_grow(self, ordinal: int) -> bool:
        """Return whether CuPy's pool may grow, and lower the other caps to match."""

        def fits() -> bool:
            is_capped = ordinal in self._cupy.caps
            return not is_capped or self.held(ordinal) <= self._room(ordinal)

        if not fits():
            allocators.release_caches()
            if not fits():
                return False
        self.adjust()
        # Until its cap was lowered, PyTorch could grow in another thread.
        return fits()

    def _release_caches(self) -> None:
        allocators.release_caches()
        self.adjust()

    def adjust(self) -> None:
        """Set every cap."""
        with self._lock:
            # A library on its own is capped at all of the room, whatever it holds.
            rivals = self._ready if len(self._ready) > 1 else []
            held: dict[Cappable, dict[int, Usage]] = {}
            for library in rivals:
                with self._reporting(library):
                    held[library] = {gpu: library.held(gpu) for gpu in self._gpus}
            for library in self._ready:
                others = [held[other] for other in held if other is not library]
                with self._reporting(library):
                    self._cap(library, others)
                    if library in held or not rivals:
                        self._errors.pop(library, None)

    def _cap(self, library: Cappable, others: list[dict[int, Usage]]) -> None:
        # Others' cached bytes do not count against CuPy: its hook can free them.
        counts_idle = library is not self._cupy
        caps = {}
        for ordinal in self._gpus:
            figures = [other[ordinal] for other in others]
            taken = sum(f.reserved if counts_idle else f.used or 0 for f in figures)
            caps[ordinal] = max(self._room(ordinal) - taken, _LEAST_CAP)
        library.cap(caps)

    def _room(self, ordinal: int) -> int:
        """Return the part of the share that the pool can never take."""
        gpu = self._gpus[ordinal]
        pool = gpu.memory.pool
        # Managed memory moves to the host when others need the GPU's.
        return gpu.share - (0 if pool is None or pool.managed else pool.maximum or 0)

    def held(self, ordinal: int) -> int:
        nbytes = 0
        for library in self._ready.copy():
            with self._reporting(library):
                nbytes += library.held(ordinal).reserved
        return nbytes

    @contextmanager
    def _reporting(self, library: Cappable) -> Iterator[None]:
        """Note a library's error, and log it once. A cap that it has stays."""
        try:
            yield
        except Exception as error:  # another version of a library may raise anything
            if library not in self._errors:
                logger.warning("%s cannot be capped: %r", library.title, error)
                self._errors[library] = repr(error)

    def _lift(self) -> None:
        with self._lock:
            self._is_over = True
            for gpu in self._gpus.values():
                gpu.memory.share = gpu.memory.caps = None
            while self._ready:
                with self._reporting(library := self._ready.pop()):
                    library.uncap()

    def obstacle(self) -> str | None:
        for library in self._ready.copy():
            with self._reporting(library):
                if library.reads_cap_once and library.caps and library.has_started():
                    return f"{library.title} keeps its cap until the process ends"
        return None

    def status(self) -> dict[str, Any]:
        """Return the piece's status, for the tightest of the GPUs. It never waits.

        ``share`` and ``context`` are bytes. A library's ``state`` is ``capped``,
        ``user`` (the user's own limit holds), ``other allocator``, or ``failed``.
        """
        known = {*self._ready, *self._errors}
        return {
            "share": min(gpu.share for gpu in self._gpus.values()),
            "context": max(gpu.context for gpu in self._gpus.values()),
            "libraries": {
                library.module: self._describe(library)
                for library in self._libraries
                if library in known
            },
        }

    def _describe(self, library: Cappable) -> dict[str, Any]:
        cap = min(library.caps.copy().values(), default=None)
        state = "user" if cap is None else "capped"
        if error := self._errors.get(library):
            state = "failed"
        else:
            with suppress(Exception):  # a status must not fail for a broken library
                if library.uses_other_allocator():
                    cap, state = None, "other allocator"
        return {"state": state, "cap": cap, "error": error}
