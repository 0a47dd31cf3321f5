"""A device tier on top of the worker's own store."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from dask.utils import format_bytes
from distributed import Worker
from distributed.system import MEMORY_LIMIT

from dask_gpusetup import values
from dask_gpusetup.errors import ConfigError, SetupError, logger
from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.sizes import Size, parse_size, to_bytes
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.plugin import Piece

#: The part of its memory that ``"auto"`` lets stored values fill. Tasks get the rest.
AUTO_FRACTION = 0.8


@dataclass(frozen=True, repr=False)
class SpillPolicy(Piece):
    """Spill values from the GPU to the host, and from there to Dask's disk tier.

    Dask's own memory limits work as before. The piece also sends and receives device
    values, so it has a job on a CPU worker too.

    Parameters
    ----------
    device_limit
        How much of each GPU stored values may fill. ``"auto"`` is 0.8 of the least
        of the slot, the `MemoryShare` and the pool's maximum, and less while free
        memory is short. With ``None``, values spill only when an allocation fails.
    cudf
        Leave cuDF's objects to cuDF's own spilling, and turn that on.
    cudf_statistics
        The level of cuDF's spill statistics, from 0 to 2.
    immutable
        Promise that no task changes its inputs in place. The host copy of an
        unspilled value is then kept, so that spilling it again is free.
    pinned_limit
        The most host memory to page-lock for fast copies. A fraction is of the
        worker's host memory, and ``"auto"`` is half of that.

    Raises
    ------
    ConfigError
        For `cudf_statistics` without `cudf`.
    SetupError
        On the worker, if `device_limit` exceeds the GPU, `cudf` comes after cuDF's
        first buffer, or dask-cuda's store would ignore these arguments.

    Notes
    -----
    - It can be added, replaced or removed while workers hold data, but `cudf` stays on.
    - It does not spill on unified memory, or beside dask-cuda's store.
    - PyTorch's, JAX's and TensorFlow's own allocators cannot ask for room, so their
      tasks have only what `device_limit` leaves.
    - **Give JAX workers one thread.** Another can invalidate JAX's graph captures.
    - A task that changes an input on a non-blocking stream must synchronize that
      stream, or return the input.

    Examples
    --------
    >>> from dask_gpusetup import Device, Slot, SpillPolicy
    >>> slot = Slot(Device(0, "GPU-0", "NVIDIA H100", 80 * 2**30))
    >>> SpillPolicy().plan(slot).figures["device-limit"] // 2**30
    64
    """

    device_limit: Size = "auto"
    _: KW_ONLY
    cudf: bool = False
    cudf_statistics: int = 0
    immutable: bool = False
    pinned_limit: Size = "auto"

    stage = Stage.SPILL
    needs_gpu = False

    def __post_init__(self) -> None:
        self.normalise(
            device_limit=_size_or_auto,
            cudf=values.boolean,
            cudf_statistics=values.whole_number(0, 2),
            immutable=values.boolean,
            pinned_limit=_size_or_auto,
        )
        if self.cudf_statistics and not self.cudf:
            raise ConfigError(
                f"{self!r}: cudf_statistics needs cudf=True (--enable-cudf-spill). "
                "Add that."
            )

    def plan(self, slot: Slot) -> Plan:
        if slot.device is None:
            return Plan(figures={"stands-down": "the worker has no GPU"})
        if slot.device.unified_memory:
            reason = "the GPU's memory is the host's own, so spilling would free none"
            return Plan(figures={"stands-down": reason})
        size = AUTO_FRACTION if self.device_limit == "auto" else self.device_limit
        limit = to_bytes(size, slot.memory)
        smallest = min(slot.devices, key=lambda device: device.total_memory)
        if limit is not None and limit > smallest.total_memory:
            raise SetupError(
                f"the limit, {format_bytes(limit)}, is above the "
                f"{format_bytes(smallest.total_memory)} of {smallest}",
                "Lower it (--device-memory-limit), or give it as a fraction like 0.8",
            )
        env = {
            "CUDF_SPILL": "on",
            "CUDF_SPILL_STATS": str(self.cudf_statistics),
            # The piece's own failure callback asks cuDF to spill.
            "CUDF_SPILL_ON_DEMAND": "off",
        }
        return Plan(env=env if self.cudf else {}, figures={"device-limit": limit})

    def apply(self, worker: Worker, slot: Slot) -> Applied:
        # Imported late, since only a worker needs the store.
        from dask_gpusetup.pieces.spill_policy import binding, install

        if binding.is_dask_cudas(worker.data):
            return install.inactive(self._leave_to_dask_cuda())
        figures = self.plan(slot).figures
        if (reason := figures.get("stands-down")) and slot.device:
            logger.info("%r keeps no device tier: %s", self, reason)
        return install.install(
            worker,
            slot,
            inactive_because=reason,
            limit=figures.get("device-limit"),
            auto_fraction=AUTO_FRACTION if self.device_limit == "auto" else None,
            cudf_statistics=self.cudf_statistics if self.cudf else None,
            immutable=self.immutable,
            pinned_limit=self._pinned_bytes(worker, slot),
        )

    def _worker_options(self, options: dict[str, Any], slot: Slot) -> dict[str, Any]:
        from dask_gpusetup.pieces.spill_policy import binding

        return binding.with_device_store(options)

    def _pinned_bytes(self, worker: Worker, slot: Slot) -> int:
        workers = len(slot.visible) * slot.workers_per_gpu // max(1, len(slot.devices))
        share = MEMORY_LIMIT // max(1, workers)
        size = 0.5 if self.pinned_limit == "auto" else self.pinned_limit
        return to_bytes(size, worker.memory_manager.memory_limit or share) or 0

    def _leave_to_dask_cuda(self) -> str:
        """Return why the piece is inactive, or raise if it would lose a setting."""
        reason = "the worker has dask-cuda's store, which does its own spilling"
        if self != SpillPolicy():
            raise SetupError(
                f"{reason} and would ignore these settings",
                "Give them to dask-cuda, or start stock workers "
                "(dask worker --preload dask_gpusetup)",
            )
        logger.warning("%r is inactive: %s", self, reason)
        return reason


def _size_or_auto(value: Any) -> Size:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return parse_size(value)
