"""The scheduler plugin behind worker groups, restrictions and warnings.

These modules travel to the scheduler as source, so `compat.remote`'s rules hold here.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import dask

from dask_gpusetup.values import boolean
from dask_gpusetup.version import __version__

NAME = "gpusetup-resources"
CONFIG_KEY = "gpusetup.scheduler-plugin"


def plugin_state(user: str, is_needed: bool, dask_scheduler: Any) -> str:
    """Return "installed", "absent", "off", or the other version that is installed.

    An installed plugin is told in the same step whether ``user`` needs it.
    """
    if plugin := dask_scheduler.plugins.get(NAME):
        if (found := getattr(plugin, "version", "0.1")) != __version__:
            return found
        plugin.use(user, is_needed)
        return "installed"
    with suppress(ValueError):
        if boolean(dask.config.get(CONFIG_KEY, True)):
            return "absent"
    return "off"
