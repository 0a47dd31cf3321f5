"""A scheduler plugin that adds a page to Dask's dashboard."""

from __future__ import annotations

import math
import time
from collections import deque

from distributed import Scheduler, SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from dask_gpusetup.compat import web
from dask_gpusetup.diagnostics.collect import HEARTBEAT_METRIC, ask_workers
from dask_gpusetup.diagnostics.report import Report, build_report
from dask_gpusetup.diagnostics.usage import TIERS

SAMPLE_MS = 1000
SAMPLES = 1800
_REPORT_SECONDS = 3
_PAGE = "gpusetup"
_SAMPLER = "gpusetup-dashboard"


class ClusterWatch:
    """What the page shows, shared by all who have it open.

    Bokeh may call `since` and `report` from threads of its own.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._report: Report | None = None
        self._next_report = 0.0
        #: The time in milliseconds, and the cluster's bytes in each tier.
        self._history: deque[dict[str, float]] = deque(maxlen=SAMPLES)

    def sample(self) -> None:
        """Add up the latest heartbeats, which asks nothing of the workers."""
        totals = dict.fromkeys(TIERS, 0.0)
        for worker in self._scheduler.workers.values():
            if tiers := worker.metrics.get(HEARTBEAT_METRIC, {}).get("memory"):
                for tier in TIERS:
                    totals[tier] += tiers[tier]
        self._history.append({"time": time.time() * 1000, **totals})

    def since(self, milliseconds: float) -> list[dict[str, float]]:
        # From a copy, which is made in one step while `sample` may be adding.
        return [s for s in self._history.copy() if s["time"] > milliseconds]

    def report(self) -> Report | None:
        """The latest report. Workers are asked only while somebody calls this."""
        self._scheduler.loop.add_callback(self._refresh)
        return self._report

    async def _refresh(self) -> None:
        if time.monotonic() < self._next_report:
            return
        self._next_report = math.inf
        try:
            facts = await ask_workers(self._scheduler, _REPORT_SECONDS)
            self._report = build_report(facts)
        finally:
            self._next_report = time.monotonic() + _REPORT_SECONDS


class GPUDashboard(SchedulerPlugin):
    """Add the page ``/gpusetup`` to the dashboard, if the scheduler has one.

    ``dask scheduler --preload dask_gpusetup`` does this too. The scheduler needs this
    package, but no GPU.

    Examples
    --------
    >>> client.register_plugin(GPUDashboard())  # doctest: +SKIP
    """

    name = "gpusetup-dashboard"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        add_dashboard_page(scheduler)


def add_dashboard_page(scheduler: Scheduler) -> None:
    """The page stays until the scheduler closes. A second call changes nothing."""
    if _SAMPLER in scheduler.periodic_callbacks or not web.has_dashboard(scheduler):
        return
    from dask_gpusetup.diagnostics.dashboard_page import fill_document

    # Not a plugin's work, since the scheduler calls each plugin for every transition.
    watch = ClusterWatch(scheduler)
    web.add_page(scheduler, _PAGE, lambda doc: fill_document(doc, watch))
    scheduler.periodic_callbacks[_SAMPLER] = PeriodicCallback(watch.sample, SAMPLE_MS)
    scheduler.periodic_callbacks[_SAMPLER].start()
