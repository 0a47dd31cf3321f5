"""Control cuDF's own spilling, without importing cuDF."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dask_gpusetup.errors import SetupError
from dask_gpusetup.runtime.import_hook import on_import

_MANAGER = "cudf.core.buffer.spill_manager"


@contextmanager
def configured(level: int | None = None) -> Iterator[None]:
    """Within a block, keep cuDF from adding its out-of-memory callback to RMM.

    This package's callback calls `spill` instead. With a ``level`` of statistics, also
    turn cuDF's spilling on. That cannot be turned off again: the buffers that it
    manages would be stranded.
    """

    def configure() -> None:
        cudf = sys.modules["cudf"]
        # cuDF refuses to add its callback to a stack that has one.
        before = cudf.get_option("spill_on_demand")
        undo.callback(cudf.set_option, "spill_on_demand", before)
        cudf.set_option("spill_on_demand", False)
        if level is None:
            return
        cudf.set_option("spill", True)
        cudf.set_option("spill_stats", level)
        started = sys.modules[_MANAGER].get_global_manager()
        if started is None:
            raise SetupError(
                "cuDF has already made buffers on this worker, with its spilling off",
                "Restart the workers, or set the piece up as they start",
            )
        started.statistics.level = level

    with ExitStack() as undo:
        undo.enter_context(on_import("cudf", configure))
        yield


def manager() -> Any:
    """Return the manager of cuDF's spilling, if that is on and has begun."""
    # cuDF's getter would settle for good whether it is on, before the user has chosen.
    return getattr(sys.modules.get(_MANAGER), "_global_manager", None)


def spill(nbytes: int) -> bool:
    """Have cuDF free ``nbytes``; say whether it freed any."""
    found = manager()
    return found is not None and bool(found.spill_device_memory(nbytes))


def device_bytes() -> int:
    """The device memory that cuDF's spilling looks after, and no store counts."""
    found = manager()
    buffers = () if found is None else found.buffers()
    return sum(buffer.size for buffer in buffers if not buffer.is_spilled)
