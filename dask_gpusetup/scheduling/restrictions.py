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
    """Return the same function or collection, run only by workers with resources.

    Unlike ``dask.annotate(resources=...)``, this survives Dask's optimisation of arrays
    and dataframes.

    Parameters
    ----------
    work
        A function, or a Dask array, dataframe or ``Delayed``. A **function** restricts
        each task that calls it, through ``submit``, ``delayed``, ``map_blocks`` or
        ``map_partitions``. In a **collection** every step is restricted, back to the
        last `restrict` or ``persist``. What is computed from it afterwards is not.
    resources
        By default ``{"GPU": 1}``. With ``{}`` a collection runs anywhere, even when a
        later step is restricted.

    Returns
    -------
    callable or collection
        A restricted copy of `work`.

    Raises
    ------
    ConfigError
        For a bag (restrict the function that you map), a method of a ``Delayed``
        (restrict the call), and what is already submitted, persisted or restricted.

    Notes
    -----
    - Dask may fuse neighbouring steps into a restricted function's task, which then
      asks for the resources of all. Nothing is fused across the border of a restricted
      collection, so use those to put consecutive steps on different kinds of worker.
    - If the scheduler cannot see a restricted function, as inside another function, the
      task fails and says so. An ``async`` function is not checked.
    - A collection is optimised when you restrict it, so select columns and rows first.
    - Inside ``dask.annotate(resources=...)``, steps that keep the annotation ask for
      both sets of resources.
    - A later step stays on GPU workers if its input is device data.
    - If no worker has the resources and no group can supply them, the task waits and
      its client gets one warning.
    - This installs the scheduler plugin ``gpusetup-resources`` through the
      ``run_function`` handler. If that is blocked, start the scheduler with
      ``--preload dask_gpusetup``. With ``gpusetup.scheduler-plugin: false`` in Dask's
      config, restricted tasks fail.
    - Dask's local schedulers ignore restrictions.

    Examples
    --------
    >>> import dask.array as da
    >>> from dask_gpusetup import restrict
    >>> @restrict
    ... def double(block):
    ...     return block * 2
    >>> x = da.ones(10, chunks=5)
    >>> float(x.map_blocks(double).sum().compute())
    20.0
    >>> loaded = restrict(x + 1, {})  # on any worker
    >>> product = restrict(loaded * loaded)  # on GPU workers
    >>> float(product.sum().compute())
    40.0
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
    call replaces the last. With an asynchronous client, await the call.

    Parameters
    ----------
    client
        A client of the scheduler.
    resources
        One name or several. A worker that has any of them is reserved, so ``[]`` ends
        the reservation.

    Raises
    ------
    ConfigError
        If `client` is no ``Client``, or `resources` are not names.
    SetupError
        If this package's scheduler plugin is turned off, cannot be installed, or comes
        from another version of the package.

    Notes
    -----
    - A task that names its worker still runs there.
    - An unrestricted task whose input is device data runs on a CPU worker too, and gets
      NumPy for CuPy and pandas for cuDF. The GPU worker keeps its own copy.
    - A step that only groups data from `restrict`, such as
      ``dask.delayed({"data": x, "label": y})``, stays on the workers with that data's
      resources. XGBoost relies on that to train on GPU workers.

    Examples
    --------
    >>> from dask_gpusetup import current_device, local_cluster, reserve_workers
    >>> with local_cluster(
    ...     devices=[0], n_workers=2, when_full="cpu", dashboard_address="127.0.0.1:0"
    ... ) as cluster, cluster.get_client() as client:
    ...     reserve_workers(client)
    ...     print(client.submit(current_device).result())
    None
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
