"""Gathering a worker's own values from one of its tasks, off the event loop.

``Client._gather`` reads them on the loop, where bringing one back would wait for
the GPU.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress
from types import SimpleNamespace
from typing import Any

from dask.typing import Key
from distributed import Client, Worker
from distributed.utils_comm import unpack_remotedata

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.spill.device_store import DeviceStore


def gathering_from(worker: Worker, store: DeviceStore) -> AbstractContextManager[None]:
    """Within a block, a client on this worker reads its device values in a thread."""

    async def gather(
        stock: Any, client: Client, futures: Any, *args: Any, **options: Any
    ) -> Any:
        if options.get("local_worker") is not worker:
            return await stock(client, futures, *args, **options)
        data = _LocalData(store)
        options["local_worker"] = SimpleNamespace(data=data)
        while True:
            # Dask reads local values once all futures are done, and before it fetches.
            with suppress(_NotReadError):
                return await stock(client, futures, *args, **options)
            _, found = unpack_remotedata(futures, byte_keys=True)
            await store.in_thread(data.read, [future.key for future in found])

    return patched(Client, "_gather", gather, expects="futures local_worker")


class _NotReadError(Exception):
    """A device value was asked for before `_LocalData.read` had it."""


class _LocalData:
    """Stands for ``worker.data`` on the event loop."""

    def __init__(self, store: DeviceStore) -> None:
        self._store = store
        self._values: dict[Key, Any] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._values or key in self._store

    def __getitem__(self, key: Key) -> Any:
        if key in self._values:
            return self._values[key]
        # Not only spilled ones: another thread may spill a value at any moment.
        if self._store.device_keys([key]):
            raise _NotReadError
        return self._store[key]

    def read(self, keys: list[Key]) -> None:
        """Read those of ``keys`` that are device values. This waits for the GPU."""
        for key in self._store.device_keys(keys):
            try:
                self._values[key] = self._store[key]
            except KeyError:
                if key in self._store:  # or else Dask now looks for it elsewhere
                    raise
