"""A scheduler plugin that adds a page to Dask's dashboard."""

from __future__ import annotations

import functools
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from dask_gpusetup.compat import web

_PAGE = "gpusetup"
_LABEL = "GPU Workers: Health and Spilling"


class GPUDashboard(SchedulerPlugin):
    """A scheduler plugin that adds the page ``/gpusetup`` to Dask's dashboard.

    The page is the first under *More...*. It shows what `report` flags, plots of device
    data and of spill traffic, each GPU with its workers, and the tasks' peak memory.
    `local_cluster` and ``dask scheduler --preload dask_gpusetup`` add it by themselves.

    Notes
    -----
    - The scheduler needs this package and Bokeh, but no GPU. If it has no dashboard,
      nothing happens. The page stays until the scheduler closes.
    - Workers are asked only while the page is open, and the plots begin when it is
      first opened. It turns grey while the scheduler sends nothing.
    - Orange marks the workers that spill the most, and red a faulty GPU.

    Examples
    --------
    >>> from dask_gpusetup import GPUDashboard
    >>> client.register_plugin(GPUDashboard())  # doctest: +SKIP
    """

    #: Its name among the scheduler's plugins.
    name = "gpusetup-dashboard"
    #: Registering it again changes nothing.
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        """Add the page. Dask calls this when the plugin is registered."""
        add_dashboard_page(scheduler)


def add_dashboard_page(scheduler: Scheduler) -> None:
    """Add the page for the scheduler's lifetime. A second call changes nothing.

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
