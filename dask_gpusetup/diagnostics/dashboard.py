"""A scheduler plugin that adds a page to Dask's dashboard."""

from __future__ import annotations

from distributed import Scheduler, SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from dask_gpusetup.compat import web

_PAGE = "gpusetup"
_SAMPLER = "gpusetup-dashboard"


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
    from dask_gpusetup.diagnostics import dashboard_page as page  # It needs Bokeh.

    # A timer and no plugin, since the scheduler calls each plugin for every transition.
    data = page.DashboardData(scheduler)
    web.add_page(scheduler, _PAGE, lambda doc: page.fill_document(doc, data))
    timer = PeriodicCallback(data.sample, page.SAMPLE_MS)
    scheduler.periodic_callbacks[_SAMPLER] = timer
    timer.start()
