"""A group's jobs and the limits on their number. A job is a nanny, batch job or Pod."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from dask_gpusetup.scheduling.plugin.messages import WorkerLoad


@dataclass(frozen=True, eq=False)
class Limits:
    """Bounds on a group's number of jobs. ``scale`` and ``adapt`` make new ones."""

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
        """A sort key for which job to end first: idle ones, then draining ones."""
        tasks = sum(worker.tasks for worker in self.workers)
        is_draining = any(worker.draining for worker in self.workers)
        return tasks > 0, not is_draining, tasks, sum(w.nbytes for w in self.workers)
