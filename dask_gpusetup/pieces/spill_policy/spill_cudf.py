"""cuDF's own spilling, without importing cuDF."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from dask_gpusetup.errors import SetupError
from dask_gpusetup.runtime.import_hook import on_import

_MANAGER = "cudf.core.buffer.spill_manager"


@contextmanager
def configured(level: int | None) -> Iterator[None]:
    """Within a block, have `spill` stand in for cuDF's own failure callback.

    With a ``level`` of statistics, also turn cuDF's spilling on. That cannot be turned
    off again: the buffers that it manages would be stranded.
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
        manager = sys.modules[_MANAGER].get_global_manager()
        if manager is None:
            raise SetupError(
                "cuDF has already made buffers on this worker, with its spilling off",
                "Restart the workers, or set the piece up as they start",
            )
        manager.statistics.level = level

    with ExitStack() as undo:
        undo.enter_context(on_import("cudf", configure))
        yield


def spill(nbytes: int) -> bool:
    """Have cuDF free ``nbytes``; say whether it freed any."""
    module = sys.modules.get(_MANAGER)
    manager = module.get_global_manager() if module else None
    return manager is not None and bool(manager.spill_device_memory(nbytes))
