"""Make a worker's set-up visible: to reports, the dashboard and Prometheus."""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from dask_gpusetup.compat.monitor import set_metric
from dask_gpusetup.diagnostics import usage
from dask_gpusetup.diagnostics.spill_wait import SpillWait
from dask_gpusetup.diagnostics.worker_facts import NAME, as_json, read_facts
from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda.survey import in_thread
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

if TYPE_CHECKING:
    from dask_gpusetup.diagnostics.record.recorder import Recorder

#: The topic of the events that say which GPUs a worker has got.
ARRIVALS = "gpusetup-arrivals"
#: The pieces that watch the CUDA context.
_WATCHERS = ("cuda-context", "health-check")
#: With any of these, tasks are expected to use the GPU, and are recorded.
_GPU_PIECES = {*_WATCHERS, usage.POOL, usage.SHARE, usage.SPILL}


def publish(runtime: WorkerRuntime) -> None:
    """Add the report's handler, a heartbeat metric and Prometheus's, once a worker."""
    worker, view = runtime.worker, _View(runtime)
    # With this handler the worker answers a report without being sent code.
    worker.handlers[NAME] = view.answer
    set_metric(worker, NAME, lambda _: view.heartbeat())
    _views[runtime] = view
    runtime.on_close.callback(_views.pop, runtime)
    runtime.on_close.callback(view.recording.close)
    runtime.on_close.callback(worker.handlers.pop, NAME)
    runtime.on_close.callback(set_metric, worker, NAME, None)
    # This is optional, but where it is installed Dask imports it in any case.
    if find_spec("prometheus_client"):
        from dask_gpusetup.diagnostics import metrics

        shown = metrics.register().runtimes
        shown.append(runtime)
        runtime.on_close.callback(shown.remove, runtime)


def follow_pieces(runtime: WorkerRuntime) -> None:
    _views[runtime].follow_pieces()


class _View:
    """Builds a worker's answers to reports, and its heartbeats, on the event loop."""

    def __init__(self, runtime: WorkerRuntime) -> None:
        self._runtime = runtime
        self._worker = runtime.worker
        self._waits = SpillWait()
        self._recorder: Recorder | None = None
        self.recording = ExitStack()
        self._announced: list[dict[str, Any]] = []
        self._dead_since: float | None = None

    def follow_pieces(self) -> None:
        runtime, gpus = self._runtime, self._gpus()
        if gpus and gpus != self._announced:
            self._announced = gpus
            self._worker.loop.add_callback(self._announce, gpus)
        if not gpus or _GPU_PIECES.isdisjoint(runtime.active.applied):
            self.recording.close()
            return
        if self._recorder is None:
            # Imported late: a worker whose pieces leave the GPU alone needs none of it.
            from dask_gpusetup.diagnostics.record.recorder import Recorder

            self._recorder = Recorder(runtime)
            self.recording.callback(setattr, self, "_recorder", None)
            self.recording.enter_context(self._recorder.running())
        self._recorder.store = usage.device_store(runtime)

    async def _announce(self, gpus: list[dict[str, Any]]) -> None:
        """Log the worker's GPUs, so that reports stop listing them as abandoned."""
        worker = self._worker
        with suppress(Exception):  # It has failed to start, and says why itself.
            await worker
            place = {"host": socket.gethostname(), "name": str(worker.name)}
            worker.log_event(ARRIVALS, place | {"gpus": gpus})

    async def answer(self) -> str:
        runtime = self._runtime
        devices = runtime.slot.devices if runtime.slot else ()
        # Start this first, so that it overlaps the rest: /proc/locks is slow to read.
        name = "+".join(device.uuid for device in devices)
        reading = in_thread(name, _read_claims, devices) if devices else None
        facts = await read_facts(self._worker)
        facts["spill-wait"] = self._waits.recent(time.monotonic())
        if reading:
            claims = await asyncio.wrap_future(reading)
            others = facts["other-gpus"] or [{} for _ in devices[1:]]
            facts["other-gpus"], gpus = others, (facts, *others)
            for key, values in [
                ("claims", claims),
                ("cap", usage.caps(runtime)),
                ("moved", usage.moved_by_gpu(runtime)),
            ]:
                for gpu, value in zip(gpus, values, strict=False):
                    gpu[key] = value
            states = {gpu.get("context") for gpu in gpus}
            self._note_death(bool(states - {None, "alive", "absent"}))
            facts["dead-since"] = self._dead_since
            facts |= await self._transfers(facts["host-gpus"])
        if recorder := self._recorder:
            facts["latest-peaks"] = recorder.latest_peaks()
            facts["recent-counts"] = recorder.recent_counts()
        return as_json(facts)

    async def _transfers(self, host_gpus: list[dict[str, Any]]) -> dict[str, Any]:
        """Return what has been sent through the host, and what NVLink could carry."""
        if usage.device_store(self._runtime) is None:
            return {}
        from dask_gpusetup.diagnostics.host_gpus import nvlinks
        from dask_gpusetup.transfer.sending import sent_through_host

        if not (sent := sent_through_host(self._worker)):
            return {}
        pairs = await asyncio.wrap_future(in_thread("links", nvlinks, host_gpus))
        own = {gpu["uuid"] for gpu in self._gpus()}
        pairs = [pair for pair in pairs if not own.isdisjoint(pair)]
        return {"sent-through-host": sent, "nvlinks": pairs}

    def heartbeat(self) -> dict[str, Any]:
        """Return what the plots need, and a report if the worker stops answering."""
        runtime, gpus = self._runtime, self._gpus()
        pieces = usage.memory_pieces(runtime)
        waited = usage.status_of(pieces, usage.SPILL).get("wait-seconds", 0)
        self._waits.note(time.monotonic(), waited, self._worker.state.executing_count)
        self._note_death()
        return {
            "hostname": socket.gethostname(),
            "gpu": gpus[0] if gpus else None,
            "gpus": gpus,
            "beat": self._recorder.heartbeat() if self._recorder else 0,
            "memory": usage.bytes_by_tier(pieces),
            "limit": usage.device_limit(pieces),
            "moved-by-gpu": [sum(m.values()) for m in usage.moved_by_gpu(runtime)],
        }

    def _note_death(self, is_dead: bool = False) -> None:
        """Keep the time at which a context was first found dead, here or by a piece."""
        applied = self._runtime.active.applied
        watchers = (applied[section] for section in _WATCHERS if section in applied)
        problems = (p for each in watchers for p in each.status().get("problems", ()))
        if self._dead_since is None and (
            is_dead or any(problem["kind"] == "dead-context" for problem in problems)
        ):
            self._dead_since = time.time()

    def _gpus(self) -> list[dict[str, Any]]:
        slot = self._runtime.slot
        return [
            {"index": device.index, "uuid": device.uuid, "model": device.name}
            for device in (slot.devices if slot else ())
        ]


_views: dict[WorkerRuntime, _View] = {}


def _read_claims(devices: Sequence[Device]) -> list[Any]:
    """Return, for each GPU, the part that each claimant holds."""
    # Imported here, since it works only on Linux.
    from dask_gpusetup.hardware.claims import claims_directory, shares_by_device

    with suppress(SetupError):
        shares = shares_by_device(devices, claims_directory())
        return [shares.get(device) for device in devices]
    return []
