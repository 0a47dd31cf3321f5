"""Keep a worker's results in its nanny's process, while the worker is replaced.

Dask forgets a result as soon as no worker has it. So when no peer can take the results,
the nanny runs a stand-in worker, the *caretaker*, for a few seconds. A worker sends
this module to its nanny as source text.
"""

from __future__ import annotations

import asyncio
import itertools
import pickle
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask
from dask.typing import Key
from distributed import Nanny, Worker
from distributed.comm import Comm, get_address_host, parse_address
from distributed.core import ConnectionPool, Status
from distributed.protocol import Serialized
from distributed.worker import get_data_from_worker

from dask_gpusetup.runtime.hand_over import (
    CARETAKER_OF,
    CARETAKER_PREFIX,
    move_to_peers,
)

_BATCH_BYTES = 2**26
_NO_PRELOADS: dict[str, Any] = {
    "distributed.worker.preload": [],
    "distributed.worker.preload-argv": [],
}
_running: set[asyncio.Task[None]] = set()


async def take_over(
    address: str, sizes: Mapping[Key, int], dask_worker: Nanny
) -> tuple[str, str, list[Key]]:
    """On a nanny: fetch results from the worker at ``address``, until others take them.

    Return the caretaker's name among the nanny's plugins, its address, and the keys
    that it has got. Telling the scheduler of them is left to the caller.
    """
    caretaker = await Caretaker(dask_worker)
    # As one of its plugins, it is closed with the nanny.
    dask_worker.plugins[caretaker.name] = caretaker
    try:
        kept = await caretaker.fetch(address, sizes)
    except BaseException:
        await dask_worker.plugin_remove(caretaker.name)
        raise
    task = asyncio.create_task(caretaker.hand_back(address, sum(sizes.values())))
    _running.add(task)
    task.add_done_callback(_running.discard)
    return caretaker.name, caretaker.address, kept


class Caretaker(Worker):
    """Stores results in files as they were sent, and serves them unchanged.

    The nanny's process may be the user's script. So this runs no task, preload, plugin
    or function of the user's, unpickles no result, and does not touch a GPU.
    """

    def __init__(self, nanny: Nanny) -> None:
        self._own_nanny = nanny
        self._files: dict[Key, Path] = {}
        self._numbers = itertools.count()
        host = get_address_host(nanny.address)
        with dask.config.set(_NO_PRELOADS):
            super().__init__(
                nanny.scheduler_addr,
                name=f"{CARETAKER_PREFIX}{uuid.uuid4().hex[:8]}",
                host=host,
                protocol=parse_address(nanny.address)[0],
                security=nanny.security,
                local_directory=str(Path(nanny.local_directory).parent),
                dashboard_address=f"{host}:0",
                nthreads=1,
                memory_limit=0,
                resources={},
                metrics={},  # Dask's own would start CUDA.
                startup_information={CARETAKER_OF: lambda _: nanny.address},
            )

    @property
    def status(self) -> Status:
        return super().status  # type: ignore[no-any-return]

    @status.setter
    def status(self, status: Status) -> None:
        idle = Status.closing_gracefully if status is Status.running else status
        Worker.status.fset(self, idle)

    def handle_worker_status_change(self, status: str, stimulus_id: str) -> None:
        """Ignore the scheduler: a caretaker must never become ``running``."""

    async def plugin_add(self, plugin: Any, name: Any = None, **_: Any) -> Any:  # type: ignore[override]
        # Take only the shuffle's plugin: a P2P shuffle needs it on every worker.
        if name == "shuffle":
            await super().plugin_add(plugin, name)
        return {"status": "OK"}

    async def plugin_remove(self, name: str) -> Any:
        if name in self.plugins:
            await super().plugin_remove(name)
        return {"status": "OK"}

    async def run(self, comm: Comm, **_: Any) -> Any:  # type: ignore[override]
        return {"status": "OK", "result": None}

    async def get_data(self, comm: Comm, keys: Collection[Key], **_: Any) -> Any:
        data = await asyncio.to_thread(self._read, keys)
        await comm.write({"status": "OK", "data": data})
        await comm.read()
        return Status.dont_reply

    async def fetch(self, address: str, sizes: Mapping[Key, int]) -> list[Key]:
        """Return the keys that could be fetched."""
        pool = await ConnectionPool(
            deserialize=False, connection_args=self.connection_args
        )
        try:
            batches = list(_batches(sizes))
            while batches:
                keys = batches.pop()
                try:
                    reply: Any = await get_data_from_worker(pool, keys, address)
                except Exception:  # One result that cannot be read fails its reply.
                    batches += [[key] for key in keys if len(keys) > 1]
                else:
                    batches += [keys] if reply["status"] == "busy" else []
                    await asyncio.to_thread(self._write, reply.get("data", {}))
        finally:
            await pool.close()
        return list(self._files)

    async def hand_back(self, old: str, nbytes: int) -> None:
        """Pass the results on once a worker runs, and close."""
        # A timeout is for results that no worker can unpickle. They are computed again.
        with suppress(OSError, RuntimeError):  # The second is for a closed caretaker.
            while self.status is Status.closing_gracefully:
                # The old worker has told the scheduler of the results once it has gone.
                has_gone = old not in await self.scheduler.ncores()
                if has_gone and await move_to_peers(self, nbytes):
                    break
                await asyncio.sleep(0.05)
        await self.teardown()
        self._own_nanny.plugins.pop(self.name, None)

    async def teardown(self, nanny: Nanny | None = None) -> None:
        await self.close(reason="gpusetup-caretaker")

    def _write(self, data: Mapping[Key, Serialized]) -> None:
        for key, value in data.items():
            if _is_error(value.header):
                continue
            path = Path(self.local_directory, f"result-{next(self._numbers)}")
            frames = list(map(pickle.PickleBuffer, value.frames))
            with path.open("wb") as file:
                pickle.dump((value.header, frames), file, protocol=5)
            self._files[key] = path

    def _read(self, keys: Collection[Key]) -> dict[Key, Serialized]:
        paths = {key: self._files[key] for key in keys if key in self._files}
        return {k: Serialized(*pickle.loads(paths[k].read_bytes())) for k in paths}


def _is_error(header: Mapping[str, Any]) -> bool:
    """Whether Dask has sent an error in place of a value, or of a part of it."""
    parts = header.get("sub-headers", ())
    return header.get("serializer") == "error" or any(map(_is_error, parts))


def _batches(sizes: Mapping[Key, int]) -> Iterator[list[Key]]:
    batch: list[Key] = []
    total = 0
    for key, size in sizes.items():
        if batch and total + size > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(key)
        total += size
    yield batch
