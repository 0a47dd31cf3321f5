"""A scheduler plugin that adds a page to Dask's dashboard."""

from __future__ import annotations

import functools
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from dask_gpusetup.compat import web

_PAGE = "gpusetup"
_LABEL = "GPU Workers: Health and Spilling"


class GPUDashboard(SchedulerPlugin):
    """Add the page ``/gpusetup`` to the dashboard, if the scheduler has one.

    `local_cluster` and ``dask scheduler --preload dask_gpusetup`` do this too. The
    scheduler needs this package, but no GPU.

    Examples
    --------
    >>> client.register_plugin(GPUDashboard())  # doctest: +SKIP
    """

    name = "gpusetup-dashboard"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        add_dashboard_page(scheduler)


def add_dashboard_page(scheduler: Scheduler) -> None:
    """The page stays until the scheduler closes. A second call changes nothing.

    Until the page is opened, its code is not imported and no timer runs for it.
    """

    @functools.cache
    def data() -> Any:
        from dask_gpusetup.diagnostics.dashboard_data import DashboardData

        return DashboardData(scheduler)

    def fill(doc: Any) -> tuple[str, str]:
        # Only now, since these need Bokeh.
        from dask_gpusetup.diagnostics import dashboard_frame, dashboard_page

        dashboard_page.fill_document(doc, data())
        return dashboard_frame.ABOVE, dashboard_frame.BELOW

    web.add_page(scheduler, _PAGE, _LABEL, fill)
