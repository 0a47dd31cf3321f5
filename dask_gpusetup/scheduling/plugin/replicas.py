"""Keep a copy of device data on a GPU worker, and have GPU workers fetch that one.

A stock worker without a GPU stores the *host form*, such as NumPy for CuPy, which Dask
counts as an equal copy.
"""

from __future__ import annotations

from collections.abc import Collection, Container
from contextlib import ExitStack
from itertools import cycle
from typing import Any

from distributed.batched import BatchedSend
from distributed.scheduler import Scheduler, TaskState, WorkerState

from dask_gpusetup.compat.patch import patched


def _has_gpu(worker: WorkerState | None) -> bool:
    return worker is not None and "GPU" in worker.resources


class Replicas:
    """Patches each way in which a scheduler copies or drops a result, until `close`."""

    def __init__(self, scheduler: Scheduler, results: Container[TaskState]) -> None:
        """``results`` is the caller's live set of the results with device data."""
        self._scheduler, self._results = scheduler, results
        self._streams: dict[BatchedSend, ExitStack] = {}
        with ExitStack() as patches:
            patch = patches.enter_context
            patch(patched(scheduler, "gather_on_worker", self._gather))
            patch(patched(scheduler, "delete_worker_data", self._delete))
            how = "close remove"
            patch(patched(scheduler, "_track_retire_worker", self._retire, expects=how))
            if amm := scheduler.extensions.get("amm"):
                patch(patched(amm, "_find_dropper", self._dropper))
                patch(patched(amm, "_find_recipient", self._recipient))
            self._patches = patches.pop_all()

    def refresh(self) -> None:
        """Call this often, and whenever workers change."""
        streams = self._scheduler.stream_comms
        with_gpu = streams.keys() & self._scheduler.resources.get("GPU", {}).keys()
        wanted = {streams[address] for address in with_gpu}
        for stream in self._streams.keys() - wanted:
            self._streams.pop(stream).close()
        for stream in wanted - self._streams.keys():
            patch = self._streams[stream] = ExitStack()
            patch.enter_context(patched(stream, "send", self._send))

    def close(self) -> None:
        for patch in (*self._streams.values(), self._patches):
            patch.close()

    def _holders(self, key: Any) -> set[WorkerState]:
        """Return the workers that have this result, if it is device data."""
        task = self._scheduler.tasks.get(key)
        return (task.who_has or set()) if task and task in self._results else set()

    def _gpu_sources(self, who_has: dict[Any, Any]) -> dict[Any, Any]:
        return {
            key: [w.address for w in self._holders(key) if _has_gpu(w)] or sources
            for key, sources in who_has.items()
        }

    def _running_gpus(self, workers: set[WorkerState]) -> set[WorkerState]:
        return set(filter(_has_gpu, workers & self._scheduler.running))

    def _send(self, stock: Any, /, *messages: Any, **options: Any) -> Any:
        for message in messages:
            if "who_has" in message:
                message["who_has"] = self._gpu_sources(message["who_has"])
        return stock(*messages, **options)

    async def _gather(self, stock: Any, worker_address: str, who_has: Any) -> Any:
        if _has_gpu(self._scheduler.workers.get(worker_address)):
            who_has = self._gpu_sources(who_has)
        return await stock(worker_address, who_has)

    async def _delete(
        self, stock: Any, worker_address: str, keys: Collection[Any], stimulus_id: str
    ) -> Any:
        """For ``rebalance`` and ``replicate``. The memory manager drops any surplus."""
        if _has_gpu(self._scheduler.workers.get(worker_address)):
            keys = [key for key in keys if all(map(_has_gpu, self._holders(key)))]
        return await stock(worker_address, keys, stimulus_id)

    async def _retire(
        self, stock: Any, ws: WorkerState, policy: Any, **how: Any
    ) -> Any:
        # First let Dask move the results that have no second copy of any kind.
        outcome = await stock(ws, policy, **how | {"close": False, "remove": False})
        if policy.no_recipients:
            return outcome
        peers = self._running_gpus(self._scheduler.running) if _has_gpu(ws) else ()
        for task, peer in zip(list(ws.has_what), cycle(peers)):
            holders = self._holders(task.key)
            if ws in holders and not self._running_gpus(holders):
                source = {task.key: [ws.address]}
                await self._scheduler.gather_on_worker(peer.address, source)
        return await stock(ws, policy, **how)

    def _dropper(self, stock: Any, ts: TaskState, candidates: Any, pending: Any) -> Any:
        found = stock(ts, candidates, pending)
        if ts not in self._results or not _has_gpu(found):
            return found
        staying = self._holders(ts.key) - pending - {found}
        if self._running_gpus(staying):
            return found
        # Drop another copy instead, unless this worker may be retiring and need it.
        others = set(candidates or staying) - {found}
        is_running = found in self._scheduler.running
        return stock(ts, others, pending) if others and is_running else None

    def _recipient(
        self, stock: Any, ts: TaskState, candidates: Any, pending: Any
    ) -> Any:
        if ts in self._results and candidates is None:
            with_gpu = self._running_gpus(self._scheduler.running)
            if found := with_gpu and stock(ts, with_gpu, pending):
                return found
        return stock(ts, candidates, pending)
