"""What the dashboard page shows. It is gathered only once somebody looks."""

from __future__ import annotations

import math
import time
from collections import deque
from typing import NamedTuple

from distributed import Scheduler
from distributed.core import Status
from tornado.ioloop import PeriodicCallback

from dask_gpusetup.diagnostics.report import Report, ask_workers
from dask_gpusetup.diagnostics.usage import TIERS
from dask_gpusetup.diagnostics.worker_facts import NAME

SAMPLER = "gpusetup-dashboard"
SAMPLE_SECONDS = 1
WINDOW_SECONDS = 120
REPORT_SECONDS = 3
#: An older report is out of date. This allows for the pause between reports, and for
#: the wait for workers that do not answer.
STALE_SECONDS = 4 * REPORT_SECONDS
# Rates are averaged over this many samples, since a large cluster's heartbeats are
# seconds apart.
_SMOOTHING = 5

_Moved = dict[tuple[str, int], int]


class Sample(NamedTuple):
    time: float
    #: The cluster's bytes of device data, by tier.
    tiers: dict[str, int]
    #: Bytes a second spilled and unspilled, by the name of each worker that did.
    rates: dict[str, float]
    #: The same for each GPU of those workers, by its place in the worker's slot.
    gpu_rates: dict[tuple[str, int], float]


class DashboardData:
    """Shared by all who have the page open.

    Bokeh may call `look` from threads of its own.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._report: tuple[Report, float] | None = None
        self._next_report = 0.0
        self._looked_at = 0.0
        self._history: deque[Sample] = deque(maxlen=WINDOW_SECONDS // SAMPLE_SECONDS)
        self._moved: deque[tuple[float, _Moved]] = deque(maxlen=_SMOOTHING)

    def look(self) -> tuple[list[Sample], tuple[Report, float] | None]:
        """Return the recent samples, and the latest report with its time.

        Workers are asked only while somebody calls this. Heartbeats are sampled for one
        window longer, so that a page that is opened again has its plots.
        """
        self._looked_at = time.monotonic()
        self._scheduler.loop.add_callback(self._refresh)
        report = self._report
        is_fresh = report and time.time() - report[1] < STALE_SECONDS
        # A copy is made in one step, while `sample` may be adding to the history.
        return list(self._history.copy()), report if is_fresh else None

    def sample(self) -> None:
        """Add up the latest heartbeats, which asks nothing of the workers."""
        tiers, moved = dict.fromkeys(TIERS, 0), {}
        for worker in self._scheduler.workers.values():
            heartbeat = worker.metrics.get(NAME, {})
            for tier, nbytes in (heartbeat.get("memory") or {}).items():
                tiers[tier] += nbytes
            for position, total in enumerate(heartbeat.get("moved-by-gpu", ())):
                moved[str(worker.name), position] = total
        now = time.monotonic()
        then, before = self._moved[0] if self._moved else (now, {})
        gpu_rates = {
            gpu: (total - before[gpu]) / (now - then)
            for gpu, total in moved.items()
            if total > before.get(gpu, total)
        }
        rates: dict[str, float] = {}
        for (name, _), rate in gpu_rates.items():
            rates[name] = rates.get(name, 0) + rate
        self._moved.append((now, moved))
        self._history.append(Sample(time.time(), tiers, rates, gpu_rates))

    def _tick(self) -> None:
        if time.monotonic() - self._looked_at < WINDOW_SECONDS:
            self.sample()
        else:
            self._scheduler.periodic_callbacks.pop(SAMPLER).stop()
            self._history.clear()
            self._moved.clear()

    async def _refresh(self) -> None:
        if self._scheduler.status in (Status.closing, Status.closed):
            return  # Its event loop may live on, and keep the page connected.
        if SAMPLER not in self._scheduler.periodic_callbacks:
            # Not a plugin, which the scheduler would call on every transition.
            timer = PeriodicCallback(self._tick, SAMPLE_SECONDS * 1000)
            self._scheduler.periodic_callbacks[SAMPLER] = timer
            timer.start()
            self.sample()
        if time.monotonic() < self._next_report:
            return
        self._next_report = math.inf
        try:
            report = await ask_workers(self._scheduler, REPORT_SECONDS)
            self._report = report, time.time()
        finally:
            self._next_report = time.monotonic() + REPORT_SECONDS
