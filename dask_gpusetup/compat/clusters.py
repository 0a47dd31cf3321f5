"""The life cycle of a cluster object."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from dask_gpusetup.compat import private

if TYPE_CHECKING:
    from distributed.deploy import Cluster


def is_adapting(cluster: Cluster) -> bool:
    adaptive = private(cluster, "_adaptive")
    return adaptive is not None and adaptive.state in ("starting", "running")


def before_closing(cluster: Cluster, callback: Callable[[], Awaitable[None]]) -> None:
    """Await ``callback`` while the scheduler is up, however the cluster closes."""
    stock = private(cluster, "_close")

    async def close(*args: Any, **kwargs: Any) -> None:
        try:
            await callback()
        finally:
            await stock(*args, **kwargs)

    vars(cluster)["_close"] = close
