"""Keep tasks and shuffles off the workers that must not run them.

Dask has no hook for its choice of a worker, so these are patches.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from distributed.core import Status
from distributed.scheduler import Scheduler, TaskState, WorkerState

from dask_gpusetup.compat import private_imports
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.scheduling.plugin.device_graphs import ON_GPU

with private_imports():
    from distributed.shuffle._core import barrier_key


class Reservation:
    """Keeps tasks that ask for no resource off the workers that have certain ones.

    A made-up resource on those tasks would need no patch. But Dask queues no task that
    has a restriction, and would then load a large graph's inputs all at once.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._resources: frozenset[str] = frozenset()
        self._workers: set[WorkerState] = set()
        self._patches = ExitStack()

    def set(self, resources: frozenset[str]) -> None:
        """Reserve the workers with these resources. With none, undo the patches."""
        scheduler, stimulus = self._scheduler, "gpusetup-reserve"
        if not resources:
            self._patches.close()
        elif not self._resources:
            self._patch()
        self._resources = resources
        before, self._workers = self._workers, set()
        for worker in scheduler.workers.values():
            scheduler.check_idle_saturated(worker)
        for worker in (before - self._workers) & scheduler.running:
            woken = scheduler.bulk_schedule_unrunnable_after_adding_worker(worker)
            scheduler.transitions(woken, stimulus)
        scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus)

    def forget(self, address: str) -> None:
        self._workers -= {w for w in self._workers if w.address == address}

    def _patch(self) -> None:
        with ExitStack() as patches:
            for name, wrapper, expects in (
                ("valid_workers", self._valid_workers, "ts"),
                ("check_idle_saturated", self._check_idle, "ws occ"),
                ("decide_worker_non_rootish", self._decide, "ts"),
                ("decide_worker_rootish_queuing_disabled", self._decide_root, "ts"),
            ):
                patch = patched(self._scheduler, name, wrapper, expects=expects)
                patches.enter_context(patch)
            self._patches = patches.pop_all()

    def _valid_workers(self, original: Any, ts: TaskState) -> Any:
        valid = original(ts)
        if self._workers and (valid is None or (ts.loose_restrictions and not valid)):
            return self._scheduler.running - self._workers
        if ts.resource_restrictions is ON_GPU:  # which the task itself did not ask for
            return valid - self._workers
        return valid

    def _check_idle(self, original: Any, ws: WorkerState, occ: float = -1.0) -> None:
        original(ws, occ)
        if self._resources.isdisjoint(ws.resources):
            self._workers.discard(ws)
        else:
            self._workers.add(ws)
            # Queued tasks go to the workers in this set.
            self._scheduler.idle_task_count.discard(ws)

    def _decide(self, original: Any, ts: TaskState) -> Any:
        # With no valid worker, Dask gives a loosely restricted task to any.
        is_loose = self._workers and ts.loose_restrictions
        if is_loose and not self._scheduler.valid_workers(ts):
            return None
        return original(ts)

    def _decide_root(self, original: Any, ts: TaskState) -> Any:
        # The original never asks which workers are valid.
        if self._workers:
            return self._scheduler.decide_worker_non_rootish(ts)
        return original(ts)


def valid_shuffles(scheduler: Scheduler) -> AbstractContextManager[None]:
    """Make a P2P shuffle pin its outputs only to workers that may run them."""

    def calculate_worker_for(original: Any, spec: Any) -> Any:
        # The original obeys a barrier's named workers, but not its resources.
        barrier = scheduler.tasks[barrier_key(spec.id)]
        before = barrier.worker_restrictions
        valid = scheduler.valid_workers(barrier)
        if valid is None:  # any worker, but only these are sure to run a task
            workers = scheduler.workers.values()
            valid = {w for w in workers if w.status in (Status.running, Status.paused)}
        if valid:
            barrier.worker_restrictions = {worker.address for worker in valid}
        try:
            return original(spec)
        finally:
            barrier.worker_restrictions = before

    shuffles = scheduler.plugins["shuffle"]
    return patched(
        shuffles, "_calculate_worker_for", calculate_worker_for, expects="spec"
    )
