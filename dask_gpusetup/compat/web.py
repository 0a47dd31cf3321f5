"""Add a page to the dashboard of a scheduler that is already running."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from tornado.ioloop import IOLoop

from dask_gpusetup.compat import private

_TEMPLATE = """{% extends "simple.html" %}
{% block content %}
{{ above | safe }}<div>{{ super() }}</div>{{ below | safe }}
{% endblock %}"""


def _bokeh_applications(scheduler: Scheduler) -> list[Any]:
    applications = private(scheduler.http_application, "applications")
    return [app for app in applications if hasattr(app, "app_paths")]


def add_page(
    scheduler: Scheduler, name: str, label: str, fill: Callable[[Any], tuple[str, str]]
) -> None:
    """Serve the Bokeh document that ``fill`` fills, between the HTML that it returns.

    Nothing is done if the scheduler has no dashboard, or has the page already.
    """
    present = _bokeh_applications(scheduler)
    if not present or any(f"/{name}" in app.app_paths for app in present):
        return
    from distributed.dashboard import core
    from distributed.dashboard import scheduler as dashboard
    from distributed.dashboard.components import scheduler as components

    def document(_: Scheduler, extra: dict[str, Any], doc: Any) -> None:
        loop.add_callback(start_timers)
        above, below = fill(doc)
        doc.template_variables.update(extra, above=above, below=below)
        doc.template = private(components, "env").from_string(_TEMPLATE)
        doc.theme = private(components, "BOKEH_THEME")

    # Memoized, so these are the very lists that every page's navigation bar shows.
    variables = private(dashboard, "template_variables")(scheduler)
    application = private(core, "BokehApplication")(
        {f"/{name}": document},
        scheduler,
        prefix=present[0].prefix,
        template_variables=variables,
    )
    loop, start_timers = IOLoop.current(), functools.cache(application.start)
    application.initialize(loop)
    scheduler.http_application.add_application(application)
    # First under "More...": the bar itself has no room, and shows only a page's path.
    variables["plots"].insert(0, {"url": name, "name": label})
