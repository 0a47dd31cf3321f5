"""Keep a dead context's error out of the replies of a worker with Dask's own store.

Dask sends the error in place of a value that it cannot serialize, and the peer reports
it as a failure of that key. If the report arrives when the key is being computed anew
on that very peer, the scheduler discards that run and starts another. After a broken
connection, the peer reports nothing and looks for the key elsewhere.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from dask.typing import Key
from distributed.comm import Comm

from dask_gpusetup.runtime.gpu_watch import unless_slow
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.on_device import keys_on_device


async def get_data(
    runtime: WorkerRuntime, stock: Any, comm: Comm, keys: Collection[Key], **rest: Any
) -> Any:
    # `SpillPolicy`'s store already closes the connection on a dead context.
    is_guarded = isinstance(runtime.worker.data, DeviceStore)
    reply = comm if is_guarded else _Reply(comm, runtime, keys)
    return await stock(reply, keys=keys, **rest)


class _Reply:
    """A connection that raises `OSError` if the dead context keeps it from writing."""

    def __init__(
        self, comm: Comm, runtime: WorkerRuntime, keys: Collection[Key]
    ) -> None:
        self._comm, self._runtime, self._keys = comm, runtime, keys

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    async def write(self, message: Any, **options: Any) -> Any:
        try:
            return await self._comm.write(message, **options, on_error="raise")
        except OSError:
            raise
        except Exception as error:  # in serializing, so nothing has been written
            runtime = self._runtime
            is_doomed = await unless_slow(runtime.is_doomed)
            if is_doomed and keys_on_device(runtime.worker).intersection(self._keys):
                raise OSError("the worker's GPU context is dead") from error
        return await self._comm.write(message, **options)
