"""The scheduler plugin behind worker groups, restrictions and warnings.

These modules travel to the scheduler as source, so `compat.remote`'s rules hold here.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Literal

import dask

from dask_gpusetup.values import boolean

NAME = "gpusetup-resources"
CONFIG_KEY = "gpusetup.scheduler-plugin"


def plugin_state(dask_scheduler: Any) -> Literal["installed", "absent", "off"]:
    """Return whether a scheduler has the plugin, and if not, whether it wants it."""
    if NAME in dask_scheduler.plugins:
        return "installed"
    with suppress(ValueError):
        if boolean(dask.config.get(CONFIG_KEY, True)):
            return "absent"
    return "off"
