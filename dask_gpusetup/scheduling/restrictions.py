"""Say where work runs, in a way that Dask's optimisers cannot lose."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

import dask
from distributed import Client, Future, default_client

from dask_gpusetup.errors import ConfigError, SetupError, logger
from dask_gpusetup.scheduling.groups.group import checked_resources
from dask_gpusetup.scheduling.install import UPGRADE, require_plugin
from dask_gpusetup.scheduling.task_resources import with_resources

T = TypeVar("T")

_prepared: weakref.WeakSet[Client] = weakref.WeakSet()


def restrict(work: T, resources: Mapping[str, float] | None = None) -> T:
    """The same function or collection, but run only by workers with these resources.

    A restricted **function** restricts each task that calls it, through ``submit``,
    ``delayed``, ``map_blocks`` or ``map_partitions``. If it is hidden where the
    scheduler cannot see it, such as inside another function, the task fails.

    In a restricted **collection** every step is restricted, back to the last
    `restrict` or ``persist``. What is computed from it afterwards is not.

    Parameters
    ----------
    work
        A function, or a Dask array, dataframe or ``Delayed``.
    resources
        By default ``{"GPU": 1}``. With ``{}`` a collection runs anywhere, even when a
        later step is restricted.

    Examples
    --------
    >>> client.submit(restrict(train), data)  # doctest: +SKIP
    >>> restrict(x @ x.T).sum().compute()  # doctest: +SKIP
    """
    needs = dict(checked_resources({"GPU": 1} if resources is None else resources))
    if isinstance(work, Future):
        raise ConfigError(
            f"{work!r} has been submitted already. Restrict the function: "
            "client.submit(restrict(function), ...)."
        )
    if not (dask.is_dask_collection(work) or callable(work)):
        raise ConfigError(
            f"A {type(work).__name__} cannot be restricted. Pass one function, or one "
            "Dask array, dataframe or Delayed."
        )
    restricted = with_resources(work, needs)
    with suppress(ValueError):  # No client yet: a worker installs the plugin.
        _prepare(default_client())
    return cast(T, restricted)


def _prepare(client: Client) -> None:
    async def install() -> None:
        try:
            await require_plugin(client.scheduler, "restrict()")
        except Exception as error:  # with an asynchronous client, nobody could catch it
            logger.warning("Restricted tasks will fail: %s", error)

    if client not in _prepared and client.status == "running":
        _prepared.add(client)
        if client.asynchronous and client.loop:
            client.loop.add_callback(install)
        else:
            client.sync(install)


def reserve_workers(client: Client, resources: Iterable[str] | str = "GPU") -> Any:
    """Keep tasks that ask for no resource off the workers that have these resources.

    It holds for all of the scheduler's clients, and for workers that join later. Each
    call replaces the last, so ``reserve_workers(client, [])`` ends it. With an
    asynchronous client, await the call.
    """
    if not isinstance(client, Client):
        raise ConfigError(
            f"{client!r} is not a Client. Write it like reserve_workers(client)."
        )
    listed = isinstance(resources, Iterable) and not isinstance(resources, str)
    names = list(resources) if listed else [resources]
    if not all(isinstance(name, str) and name for name in names):
        raise ConfigError(
            f"resources={resources!r} are not names. Write them like ['GPU', 'MEMORY']."
        )

    async def reserve() -> None:
        connection: Any = client.scheduler
        await require_plugin(connection, "reserve_workers()")
        if cause := await connection.gpusetup_reserve(resources=names):
            raise SetupError(f"workers cannot be reserved, since {cause}", UPGRADE)

    return client.sync(reserve)
