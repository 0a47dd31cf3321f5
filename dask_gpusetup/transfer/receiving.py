"""Fetching values so that one which cannot be rebuilt fails only the tasks that use it.

Dask deserializes a whole reply as it reads it, and after an error the tasks wait for
ever. So the reply is read undecoded, and each value is deserialized here. One that
fails is stored as an `UndecodedValue`, and raises its error when a task reads it.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import distributed.worker
from distributed import Worker
from distributed.comm import Comm
from distributed.comm.utils import OFFLOAD_THRESHOLD
from distributed.protocol import Serialized
from distributed.utils import nbytes, offload

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.compat.remote import FunctionSource
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.undecoded import UndecodedValue, decode
from dask_gpusetup.transfer.decoder import StockArray

#: For each of this process's workers, by address: what keeps a device value undecoded.
#: The `delivery` of every release looks here, so this name and the module's must stay.
RECEIVERS: dict[str, type[UndecodedValue]] = {}
#: How the name of each array type ends, and the module that rebuilds it.
_ARRAYS = {"cupy.ndarray": "cupy", ".DeviceNDArray": "numba.cuda"}
_ARRAY_NAMES = tuple(_ARRAYS)


@contextmanager
def receiving_into(worker: Worker) -> Iterator[None]:
    """Within a block, deserialize each value that the worker fetches by itself."""

    async def fetch(stock: Any, rpc: Any, *args: Any, **options: Any) -> Any:
        # A worker that restricts its deserializers must not decode a value later.
        if rpc is not worker.rpc or rpc.deserializers:
            return await stock(rpc, *args, **options)
        reply = await stock(_Pool(rpc), *args, **options)
        data = reply.get("data", {})
        frames = (f for v in data.values() if type(v) is Serialized for f in v.frames)
        if OFFLOAD_THRESHOLD and sum(map(nbytes, frames)) > OFFLOAD_THRESHOLD:
            await offload(_decode_all, data)
        else:
            _decode_all(data)
        return reply

    address = worker.address
    with patched(distributed.worker, "get_data_from_worker", fetch, expects="rpc"):
        RECEIVERS[address] = UndecodedValue
        try:
            yield
        finally:
            del RECEIVERS[address]


class _Pool:
    """A worker's connection pool, whose replies leave their ``data`` undecoded."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    async def connect(self, address: str) -> Any:
        comm = await self._pool.connect(address)
        return comm if address.startswith("inproc") else _Connection(comm)

    def reuse(self, address: str, comm: Any) -> None:
        self._pool.reuse(address, comm.comm if type(comm) is _Connection else comm)


class _Connection:
    def __init__(self, comm: Comm) -> None:
        self.comm = comm

    def __getattr__(self, name: str) -> Any:
        return getattr(self.comm, name)

    async def read(self, deserializers: Any = None) -> Any:
        before, self.comm.deserialize = self.comm.deserialize, False
        try:
            reply = await self.comm.read(deserializers=deserializers)
        finally:
            self.comm.deserialize = before
        for name, item in reply.items() if type(reply) is dict else ():
            if type(item) is Serialized:  # the error of a request that failed
                reply[name] = decode(item.header, item.frames)
        return reply


def _decode_all(data: dict[Any, Any]) -> None:
    # Any thread uses the first GPU by default, which is right unless it is another's.
    with driver.current_context() if driver.own_ordinal() else nullcontext():
        for key, value in data.items():
            if type(value) is Serialized:
                data[key] = _decode(value.header, value.frames)


def _decode(header: dict[str, Any], frames: list[Any]) -> Any:
    """A device value stays as it came until a task needs it, or it is sent on."""
    has_arrays = _redirect_arrays(header)
    value = UndecodedValue(pickle.dumps(header), frames)
    with suppress(Exception):  # it is raised again by each read
        if not has_arrays:
            value = decode(header, frames)
    return value


def _redirect_arrays(header: dict[str, Any]) -> bool:
    """Have `decoder` rebuild the arrays of a stock sender; say if there are any."""
    if "sub-headers" in header:
        return sum(map(_redirect_arrays, header["sub-headers"])) > 0
    name = header.get("type")
    if header.get("serializer") != "dask" or not str(name).endswith(_ARRAY_NAMES):
        return False
    module = next(_ARRAYS[end] for end in _ARRAYS if str(name).endswith(end))
    header["sub-header"]["module"] = module
    header["type-serialized"] = _stock_array_type()
    return True


@functools.cache
def _stock_array_type() -> bytes:
    return pickle.dumps(FunctionSource(StockArray))
