"""Let pieces wrap a worker's ``get_data`` handler, which is patched only once."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from distributed import Worker

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.runtime.hook_list import HookList

#: Called as ``hook(get_data, comm, keys=keys, **options)``.
ReplyHook = Callable[..., Awaitable[Any]]


def reply_hooks(worker: Worker) -> HookList[ReplyHook]:
    """Return a list whose hooks wrap the worker's ``get_data`` handler."""

    async def get_data(stock: Any, comm: Any, **options: Any) -> Any:
        for hook in hooks.inner_first:
            stock = partial(hook, stock)
        return await stock(comm, **options)

    expected = "comm keys who serializers"
    hooks: HookList[ReplyHook] = HookList(
        lambda: patched(worker.handlers, "get_data", get_data, expects=expected)
    )
    return hooks
