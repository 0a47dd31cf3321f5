"""Replace a worker that can no longer use its GPU."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from distributed import Worker

from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.values import boolean, whole_number


@dataclass(frozen=True, repr=False)
class HealthCheck(Piece):
    """Replace a worker whose CUDA context has died, and leave a faulty GPU alone.

    Only the task that killed the context fails. A worker that leaks GPU memory is
    flagged.

    Parameters
    ----------
    max_restarts
        How often in an hour a nanny replaces a worker whose context has died. The next
        time, the worker leaves for good.
    leak_threshold
        Flag a worker whose memory keeps growing, once that has taken this fraction of
        the room that its models leave. ``None`` flags none.
    replace_leaking
        Replace a flagged worker between two tasks, and keep its results.
    max_tasks
        Replace any worker in that way after this many tasks.
    """

    max_restarts: int = 20
    leak_threshold: float | None = 0.5
    replace_leaking: bool = False
    max_tasks: int | None = None

    def __post_init__(self) -> None:
        self.normalise(
            max_restarts=whole_number(0, 1000),
            leak_threshold=_fraction,
            replace_leaking=boolean,
            max_tasks=lambda n: None if n is None else whole_number(1, 2**50)(n),
        )
        if self.replace_leaking and self.leak_threshold is None:
            raise ConfigError(
                "HealthCheck: replace_leaking=True has no effect with "
                "leak_threshold=None. Give a threshold, such as 0.5."
            )

    def plan(self, slot: Slot) -> Plan:
        if self.leak_threshold is None:
            return Plan()
        return Plan(figures={"leak-threshold": int(self.leak_threshold * slot.memory)})

    def apply(self, worker: Worker, slot: Slot) -> Applied:
        # Imported late, since only a GPU worker needs them.
        from dask_gpusetup.pieces.health_check.replacement import Limits
        from dask_gpusetup.pieces.health_check.supervisor import Supervisor

        if (self.replace_leaking or self.max_tasks) and not worker.nanny:
            raise SetupError(
                "this worker has no nanny that could replace it",
                "Start it with a nanny, or leave out replace_leaking and max_tasks",
            )
        limits = Limits(
            self.max_restarts, self.leak_threshold, self.replace_leaking, self.max_tasks
        )
        runtime = WorkerRuntime.of(worker)
        supervisor = Supervisor(runtime, slot.devices, limits)
        undo = ExitStack()
        undo.enter_context(supervisor.running())
        return Applied(undo=undo.close, status=supervisor.status)


def _fraction(value: Any) -> float | None:
    if value is None or value is False:
        return None
    with suppress(TypeError, ValueError):
        if 0 < float(value) < 1:
            return float(value)
    raise ValueError("is not a fraction of the slot. Give a number between 0 and 1.")
