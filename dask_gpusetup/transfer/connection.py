"""A receiver's side of a request for data, which leaves the values undecoded."""

from __future__ import annotations

import weakref
from typing import Any

from distributed.comm import Comm
from distributed.protocol import Serialized

from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.undecoded import decode
from dask_gpusetup.transfer import shared_memory

#: The connections on which a read of shared memory has failed.
_socket_only: weakref.WeakSet[Comm] = weakref.WeakSet()
_NOT_READ = "A peer's shared memory cannot be read, so its data comes by socket"


class UndecodingPool:
    """Wraps a worker's connection pool for one request, to skip deserialization.

    Pass ``store`` if the peer may be on this host: it is then asked for shared memory.
    """

    def __init__(self, pool: Any, store: DeviceStore | None) -> None:
        self._pool = pool
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    async def connect(self, address: str) -> Any:
        comm = await self._pool.connect(address)
        if address.startswith("inproc"):
            return comm
        return _Connection(comm, None if comm in _socket_only else self._store)

    def reuse(self, address: str, comm: Any) -> None:
        self._pool.reuse(address, comm.comm if type(comm) is _Connection else comm)


class _Connection:
    def __init__(self, comm: Comm, store: DeviceStore | None) -> None:
        self.comm = comm
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self.comm, name)

    async def write(self, message: Any, **options: Any) -> Any:
        if type(message) is dict and self._store is not None:
            self._request, self._options = message, options
            keys = [*message["keys"], shared_memory.neighbourhood()]
            message = {**message, "keys": keys}
        return await self.comm.write(message, **options)

    async def read(self, deserializers: Any = None) -> Any:
        reply, store = await self._read(deserializers), self._store
        if store is None or type(reply) is not dict or shared_memory.LOAN not in reply:
            return reply
        arguments = reply.pop(shared_memory.LOAN), store.buffers, store.has_gpu
        try:
            reply["data"].update(await store.in_thread(shared_memory.read, *arguments))
            return reply
        except Exception as error:  # the sender waits for its "OK", whatever has failed
            failure = error.with_traceback(None)  # which would hold the copies so far
        _socket_only.add(self.comm)
        await self.comm.write("OK")
        await self.comm.write(self._request, **self._options)
        reply = await self._read(deserializers)
        store.faults.report(_NOT_READ, failure)  # not reached if the peer has died
        return reply

    async def _read(self, deserializers: Any) -> Any:
        before, self.comm.deserialize = self.comm.deserialize, False
        try:
            reply = await self.comm.read(deserializers=deserializers)
        finally:
            self.comm.deserialize = before
        for name, item in reply.items() if type(reply) is dict else ():
            if type(item) is Serialized:  # the error of a request that failed
                reply[name] = decode(item.header, item.frames)
        return reply
