"""What a scaler knows of a job, and the limits on their number."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from dask_gpusetup.scheduling.plugin.messages import WorkerLoad


@dataclass(frozen=True, eq=False)
class Limits:
    """In jobs. Each call of ``scale`` or ``adapt`` makes a new one."""

    least: int
    most: int
    interval: float = 1.0
    #: For how long a job must have been needless before it goes.
    patience: float = 0.0


@dataclass
class Job:
    started_at: float
    joined_at: float = math.inf
    seen_at: float = math.inf
    has_worked: bool = False
    workers: list[WorkerLoad] = field(default_factory=list)

    def cost(self) -> tuple[bool, bool, int, int]:
        """Sort idle jobs first, and then those that are draining already."""
        tasks = sum(worker.tasks for worker in self.workers)
        is_draining = any(worker.draining for worker in self.workers)
        return tasks > 0, not is_draining, tasks, sum(w.nbytes for w in self.workers)
