"""Keep a copy of device data on a GPU worker, and have GPU workers fetch that one.

A stock worker without a GPU stores the *host form*, such as NumPy for CuPy, which Dask
counts as an equal copy.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from distributed.core import Status
from distributed.scheduler import Scheduler, TaskState, WorkerState

from dask_gpusetup.compat.patch import patched


def _has_gpu(worker: WorkerState) -> bool:
    return "GPU" in worker.resources


@contextmanager
def preferring_gpus(
    scheduler: Scheduler, results: Container[TaskState]
) -> Iterator[None]:
    """Within a block, the Active Memory Manager keeps ``results`` on GPU workers."""

    def dropper(stock: Any, ts: TaskState, candidates: Any, pending_drop: Any) -> Any:
        found = stock(ts, candidates, pending_drop)
        if found and ts in results and found.status is Status.running:
            holders = (ts.who_has or set()) - pending_drop
            on_gpus = set(filter(_has_gpu, holders)) & scheduler.running
            if on_gpus == {found}:
                others = set(candidates or holders) - {found}
                return stock(ts, others, pending_drop) if others else None
        return found

    def recipient(stock: Any, ts: TaskState, candidates: Any, pending_repl: Any) -> Any:
        if ts in results and candidates is None:
            with_gpu = set(filter(_has_gpu, scheduler.running))
            if found := with_gpu and stock(ts, with_gpu, pending_repl):
                return found
        return stock(ts, candidates, pending_repl)

    with ExitStack() as patches:
        if amm := scheduler.extensions.get("amm"):
            patches.enter_context(patched(amm, "_find_dropper", dropper))
            patches.enter_context(patched(amm, "_find_recipient", recipient))
        yield


def name_gpu_holders(
    message: dict[str, Any], task: TaskState, results: Container[TaskState]
) -> None:
    """In a task's message to a GPU worker, leave out the holders of a host form."""
    if task.processing_on and _has_gpu(task.processing_on):
        for source in filter(results.__contains__, task.dependencies):
            if holders := [w.address for w in source.who_has or () if _has_gpu(w)]:
                message["who_has"][source.key] = holders
