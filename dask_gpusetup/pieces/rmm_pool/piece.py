"""An RMM memory pool on each of the worker's GPUs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from dask.tokenize import tokenize
from dask.utils import format_bytes
from distributed import Worker

from dask_gpusetup import values
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.hardware.cuda import driver, nvml
from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.sizes import Size, parse_size, to_bytes
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

_ALIGNMENT = 256
_LIBRARIES = ("cupy", "numba", "torch")
# Left outside the pool, for the context, kernels and libraries that bypass RMM.
_HEADROOM_FRACTION = 0.1
_MOST_HEADROOM = 2 * 2**30
_PREDECESSOR_WAIT_SECONDS = 5


@dataclass(frozen=True, repr=False)
class RMMPool(Piece):
    """Build an RMM resource stack on each GPU, install it, and route libraries to it.

    Workers need the ``cu12`` or ``cu13`` extra; clients do not. Each size is for one
    GPU: bytes, text such as ``"8GiB"``, or a fraction of the worker's slot, which is
    its share of that GPU.

    Parameters
    ----------
    size
        What to reserve at the start. By default nothing: the pool grows on demand.
    maximum
        The most that it may grow to. By default the slot less some headroom, or no
        limit for managed memory and ``kind="direct"``. A `MemoryShare` lowers both
        sizes to fit it.
    kind
        ``"pool"``; ``"async"``, the driver's own pool; ``"arena"``, which takes all
        of its memory at once; or ``"direct"``, which keeps none in reserve.
    managed
        Allocate managed memory, which can exceed the GPU's.
    libraries
        ``"auto"`` routes CuPy and Numba to the pool if and when they are imported.
        A list of ``"cupy"``, ``"numba"`` and ``"torch"`` imports and routes those
        at once, and fails if it cannot.
    upstream
        A function without arguments, or ``"module:function"``, that makes the base
        resource in place of RMM's own.
    release_threshold
        With ``kind="async"``, the size above which unused memory is given back.
    log_directory
        Where each worker writes its own log of allocations.
    track_allocations
        Remember each live allocation, to find leaks.
    statistics
        Count allocations and their peak, for ``rmm.statistics``.

    Raises
    ------
    ConfigError
        If an argument is invalid, or contradicts another: ``kind="async"``, `managed`
        and `upstream` exclude each other.
    SetupError
        On the worker, if `size` is not free, RMM is missing or does not work with the
        driver, or other code has installed a pool. No GPU then gets a pool.

    Notes
    -----
    - The default headroom is a tenth of the slot, at most 2 GiB, for the CUDA context
      and libraries that bypass RMM. ``size=1.0`` never fits.
    - cuDF uses RMM by itself. PyTorch is routed only if listed. **Otherwise it has only
      the memory that the pool has not reserved.**
    - PyTorch can be routed only before it uses the GPU, and stays routed. Then
      ``torch.cuda.memory_stats()`` and ``cudnn.benchmark = True`` raise, and
      ``record_stream`` does nothing.
    - Numba must hold no memory when it is routed, and its ``get_memory_info()`` then
      raises. Existing CuPy arrays stay outside the pool.
    - A pool can be replaced only when it is empty. After a PyTorch matrix product that
      takes a restart, since cuBLAS keeps a workspace.
    - ``rmm.reinitialize`` and cudf-polars install their own resource, so `maximum`
      stops holding. The worker warns, `report` shows ``displaced``, and the pool is
      freed once it is empty.
    - With `SpillPolicy`, a failed allocation spills and is retried. RMM would log each
      attempt, so its log level becomes ``critical``, unless you set another or
      ``RMM_DEBUG_LOG_FILE``.
    - `upstream` is called for each GPU, with its context current. Only an importable
      function can be written as settings.

    Examples
    --------
    >>> from dask_gpusetup import Device, RMMPool, Slot
    >>> slot = Slot(Device(0, "GPU-0", "NVIDIA H100", total_memory=80 * 2**30))
    >>> figures = RMMPool(0.5).plan(slot).figures
    >>> figures["size"] // 2**30, figures["maximum"] // 2**30
    (40, 78)
    >>> client.register_plugin(RMMPool("8GiB", maximum="16GiB"))  # doctest: +SKIP
    """

    size: Size = None
    maximum: Size = None
    kind: str = "pool"
    managed: bool = False
    libraries: Sequence[str] | str = "auto"
    upstream: Callable[[], Any] | str | None = field(default=None, compare=False)
    _: KW_ONLY
    release_threshold: Size = None
    log_directory: str | None = None
    track_allocations: bool = False
    statistics: bool = False
    # Stands for `upstream` in comparisons: a copy of a function is not equal to it.
    _upstream_identity: str | None = field(default=None, init=False)

    stage = Stage.POOL

    def __post_init__(self) -> None:
        self.normalise(
            size=parse_size,
            maximum=parse_size,
            kind=values.choice("pool", "async", "arena", "direct"),
            managed=values.boolean,
            libraries=_libraries,
            upstream=_upstream,
            release_threshold=parse_size,
            log_directory=values.path,
            track_allocations=values.boolean,
            statistics=values.boolean,
        )
        object.__setattr__(self, "_upstream_identity", _identity(self.upstream))
        if contradiction := self._contradiction():
            raise ConfigError(f"{self!r}: {contradiction}.")

    def _contradiction(self) -> str | None:
        if self.kind == "async" and (self.managed or self.upstream):
            return "kind='async' takes neither managed nor upstream. Use kind='pool'"
        if self.managed and self.upstream:
            return "managed and upstream both choose the base resource. Drop one"
        if self.release_threshold and self.kind != "async":
            return "release_threshold needs kind='async' (--rmm-async). Add that"
        if self.kind == "direct" and self.size:
            return "kind='direct' reserves nothing. Drop size, or use kind='pool'"
        # Bytes and a fraction can be compared only once the slot is known.
        size, maximum = parse_size(self.size), parse_size(self.maximum)
        if size and maximum and type(size) is type(maximum) and size > maximum:
            return "size is above maximum. Lower the one or raise the other"
        return None

    @property
    def _uses_managed_memory(self) -> bool:
        return self.managed

    def plan(self, slot: Slot) -> Plan:
        size = _aligned(self.size, slot) or 0
        maximum = _aligned(self.maximum, slot)
        if maximum is not None and size > maximum:
            raise SetupError(
                f"the size, {format_bytes(size)}, is above the maximum, "
                f"{format_bytes(maximum)}",
                "Lower the one or raise the other",
            )
        if self.kind == "arena":
            # An arena cannot grow, so it has one size.
            maximum = size = maximum or size or _with_headroom(slot)
        elif maximum is None and self.kind != "direct" and not self.managed:
            maximum = max(size, _with_headroom(slot))
        figures = {"kind": self.kind, "size": size, "maximum": maximum}
        if self.release_threshold:
            figures["release-threshold"] = _aligned(self.release_threshold, slot)
        if size > slot.memory and not self.managed:
            raise SetupError(
                f"asked for {format_bytes(size)}, but at most "
                f"{format_bytes(slot.memory)} can be free: that is this worker's "
                f"whole share of {slot.device}",
                "Lower the size (--rmm-pool-size), or give it as a fraction like 0.8",
            )
        return Plan(figures=figures)

    def _resolved(self, slot: Slot) -> dict[str, Any]:
        """The arguments that shape the resource stack, with sizes in bytes."""
        figures = self.plan(slot).figures
        names = "kind managed upstream log_directory track_allocations statistics"
        return {name: getattr(self, name) for name in names.split()} | {
            "size": figures["size"],
            "maximum": figures["maximum"],
            "release_threshold": figures.get("release-threshold"),
        }

    async def _wait_until_ready(self, worker: Worker, slot: Slot) -> None:
        # A killed worker's claim is free a moment before its memory is.
        size, memories = self._resolved(slot)["size"], WorkerRuntime.of(worker).memories
        deadline = time.monotonic() + _PREDECESSOR_WAIT_SECONDS
        for ordinal, device in enumerate(slot.devices, driver.own_ordinal()):
            old = memories[ordinal].pool
            needed = memories[ordinal].allowed(size) - (old.reserved() if old else 0)
            while needed > 0 and not self.managed:
                free = await asyncio.to_thread(nvml.free_memory, device)
                if free is None or free >= needed or time.monotonic() > deadline:
                    break
                await asyncio.sleep(0.05)  # the driver has no event for freed memory

    def apply(self, worker: Worker, slot: Slot) -> Applied:
        return self._build(worker, slot)()

    def _begin_apply(self, worker: Worker, slot: Slot) -> Callable[[], Applied] | None:
        is_overridden = type(self).apply is not RMMPool.apply
        return None if is_overridden else self._build(worker, slot)

    def _build(self, worker: Worker, slot: Slot) -> Callable[[], Applied]:
        try:
            from dask_gpusetup.pieces.rmm_pool import pools, rmm_stack
        except ImportError as error:
            raise SetupError(
                f"RMM cannot be imported on this worker ({error})",
                "Install dask-gpusetup's extra `cu12` or `cu13` there, to match the "
                "driver, or drop the pool",
            ) from None

        spec = rmm_stack.PoolSpec(**self._resolved(slot))
        given = max(_aligned(size, slot) or 0 for size in (self.size, self.maximum))
        stacks = pools.build(worker, slot, spec, given)
        return partial(pools.install, worker, stacks, spec, self.libraries)


def _aligned(size: Size, slot: Slot) -> int | None:
    nbytes = to_bytes(size, slot.memory)
    return None if nbytes is None else max(nbytes - nbytes % _ALIGNMENT, _ALIGNMENT)


def _with_headroom(slot: Slot) -> int:
    nbytes = slot.memory - min(int(slot.memory * _HEADROOM_FRACTION), _MOST_HEADROOM)
    return nbytes - nbytes % _ALIGNMENT


def _libraries(value: Any) -> tuple[str, ...] | str:
    names = [] if value is None else [name.lower() for name in values.entries(value)]
    if names == ["auto"]:
        return "auto"
    return tuple(sorted(set(map(values.choice(*_LIBRARIES), names))))


def _upstream(value: Any) -> Callable[[], Any] | str | None:
    if value is None or callable(value):
        found: Callable[[], Any] | None = value
        return found
    if isinstance(value, str) and values.is_reference(value):
        return value
    raise ValueError("is not a function. Give one, or its name as 'module:function'.")


def _identity(upstream: Callable[[], Any] | str | None) -> str | None:
    if upstream is None or isinstance(upstream, str):
        return upstream
    name = values.reference_to(upstream)
    # In a notebook, one name may stand for one function after another.
    return name if name and not name.startswith("__main__:") else tokenize(upstream)
