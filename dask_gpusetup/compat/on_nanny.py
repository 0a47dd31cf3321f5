"""Functions that run on a nanny, to do what it has no handler for.

A worker sends this module as source text, so it imports nothing of this package.
"""

from __future__ import annotations

import asyncio
from typing import Any

_EXIT_SECONDS = 15
_stopping: set[asyncio.Future[None]] = set()


def set_variables(variables: dict[str, str], dask_worker: Any) -> None:
    """Have the nanny start its later workers with these variables."""
    dask_worker.env.update(variables)
    dask_worker.process.env.update(variables)


def expect_exit(reason: str, dask_worker: Any) -> None:
    """Have the nanny wait for its closing worker, and kill it if it lingers.

    A process can hang in the driver as it exits. A worker that closes unasked also
    takes two seconds longer, and may log that it has died unexpectedly.
    """
    stop = asyncio.ensure_future(dask_worker.kill(timeout=_EXIT_SECONDS, reason=reason))
    _stopping.add(stop)
    stop.add_done_callback(_stopping.discard)


def plugin_modules(dask_worker: Any) -> dict[str, str]:
    """Return, by the name of each of the nanny's plugins, the module of its class."""
    return {name: type(p).__module__ for name, p in dask_worker.plugins.items()}


async def change_plugins(changes: dict[str, bytes | None], dask_worker: Any) -> None:
    """Add pickled plugins by name, and remove those that are ``None``."""
    for name, plugin in changes.items():
        if plugin is not None:
            await dask_worker.plugin_add(plugin, name=name)
        elif name in dask_worker.plugins:
            await dask_worker.plugin_remove(name)
