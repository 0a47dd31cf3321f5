"""Add a page to the dashboard of a scheduler that is already running."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from tornado.ioloop import IOLoop

from dask_gpusetup.compat import private


def has_dashboard(scheduler: Scheduler) -> bool:
    return bool(_bokeh_applications(scheduler))


def _bokeh_applications(scheduler: Scheduler) -> list[Any]:
    applications = private(scheduler.http_application, "applications")
    return [app for app in applications if hasattr(app, "app_paths")]


def add_page(scheduler: Scheduler, name: str, fill: Callable[[Any], None]) -> None:
    """Serve the Bokeh document that ``fill`` fills, and link to it."""
    from distributed.dashboard import core
    from distributed.dashboard import scheduler as dashboard
    from distributed.dashboard.components import scheduler as components

    def document(_: Scheduler, extra: dict[str, Any], doc: Any) -> None:
        fill(doc)
        doc.template = private(components, "env").get_template("simple.html")
        doc.template_variables.update(extra)
        doc.theme = private(components, "BOKEH_THEME")

    # Memoized, so this is the very list that every page's navigation bar shows.
    variables = private(dashboard, "template_variables")(scheduler)
    application = private(core, "BokehApplication")(
        {f"/{name}": document},
        scheduler,
        prefix=_bokeh_applications(scheduler)[0].prefix,
        template_variables=variables,
    )
    application.initialize(IOLoop.current())
    application.start()
    scheduler.http_application.add_application(application)
    variables["pages"].append(name)
