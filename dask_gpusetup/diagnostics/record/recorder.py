"""Count a worker's tasks, their device memory and their waits, and its GPUs' time."""

from __future__ import annotations

import json
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed.core import Status
from distributed.worker_state_machine import RescheduleEvent

from dask_gpusetup.compat.monitor import gpu_utilisations
from dask_gpusetup.diagnostics.record import totals
from dask_gpusetup.diagnostics.record.growth import Growth, watching_libraries
from dask_gpusetup.diagnostics.record.totals import counter
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.gate import Proceed, TaskHooks, Ticket
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

if TYPE_CHECKING:
    from dask_gpusetup.spill.device_store import DeviceStore

#: How many task prefixes a worker tells apart. Half are kept for those that use device
#: memory.
_MOST_NAMES = 512
_LONGEST_NAME = 100
#: Reading PyTorch's figures would add several percent to a trivial task. So once this
#: many tasks of a name have used no device memory, only every so many are measured,
#: for as long as they follow each other within `_FLOOD_SECONDS`.
_TRUSTED_AFTER, _SPOT_CHECK = 100, 50
_FLOOD_SECONDS = 0.01
#: A peak is rounded up to this many significant bits, by under 2%. Each distinct value
#: becomes a counter on the scheduler, so this bounds their number.
_PEAK_BITS = 7


@dataclass(slots=True)
class _Name:
    """The tasks of one name on this worker."""

    name: str
    counter: str
    count: int = 0
    peak: int = 0
    #: Whether the next is measured, even if it is not expected to need device memory.
    is_due: bool = True
    #: When the last one began.
    began: float = 0.0
    #: When the last task that used device memory ended, and its peak.
    latest: tuple[float, int] | None = None


@dataclass(slots=True)
class _Run:
    """A task that is measured."""

    began: float
    #: How many waits for spills the worker had counted by then.
    waits_before: int
    inputs: list[Key]
    peak: int = 0
    wait: float = 0.0


@dataclass(slots=True)
class _Clock:
    """The time in which a GPU has had at least one task."""

    tasks: int = 0
    seconds: float = 0.0
    #: While there are tasks, `seconds` is counted up to here.
    until: float = 0.0

    def take(self, now: float) -> float:
        """Return the seconds since the last call."""
        seconds = self.seconds + (now - self.until if self.tasks else 0)
        self.seconds, self.until = 0.0, now
        return seconds


class Recorder:
    """Its methods are called on the event loop, but for the hooks on task threads."""

    def __init__(self, runtime: WorkerRuntime) -> None:
        self._runtime = runtime
        self._worker = runtime.worker
        self._schedule = runtime.gate.schedule
        #: The worker's store, while it has a `SpillPolicy`.
        self.store: DeviceStore | None = None
        self._names: dict[str, _Name] = {}
        self._others = _Name(totals.OTHERS, counter(totals.COUNT, totals.OTHERS))
        self._runs: dict[Ticket | None, _Run] = {}
        #: The GPUs' time is counted up to here.
        self._counted_until = time.monotonic()
        #: By a GPU's place in the slot.
        self._clocks = [_Clock() for _ in driver.own_ordinals()]
        #: The number of the last heartbeat, its counters, and those of the next.
        self._beat = 0
        self._taken: Mapping[Any, float] = {}
        self._next: Mapping[Any, float] = self._worker.digests_total_since_heartbeat

    @contextmanager
    def running(self) -> Iterator[None]:
        # Waits for spills are timed from outside the spill policy's hooks, and memory
        # is measured inside all hooks, so that only the task's own work counts.
        outer = TaskHooks(around=self._around, on_thread=self._time_waits)
        inner = TaskHooks(on_thread=self._measure)
        gate = self._runtime.gate
        with (
            watching_libraries(),
            gate.hooked(Stage.SPILL - 2, outer),
            gate.hooked(Stage.TAGS + 1, inner),
        ):
            try:
                yield
            finally:
                self.count_time()
                self._send_last_counts()

    def latest_peaks(self) -> dict[str, tuple[float, int]]:
        return {e.name: e.latest for e in self._names.values() if e.latest}

    def heartbeat(self) -> int:
        """Call this as a heartbeat is made. Return its number, for it to carry."""
        # By now Dask has taken its counters for this heartbeat, and begun new ones.
        counters = self._worker.digests_total_since_heartbeat
        self._taken = {} if self._next is counters else self._next
        self._next = counters
        self._beat += 1
        self.count_time()
        return self._beat

    def recent_counts(self) -> list[tuple[int, dict[str, float]]]:
        """Return the counters that the scheduler may lack, by heartbeat number."""
        batches = [self._taken, self._next]
        if (newest := self._worker.digests_total_since_heartbeat) is not self._next:
            batches.append(newest)
        return list(enumerate(map(totals.own_counters, batches), self._beat))

    def count_time(self) -> None:
        """Add the time since the last call to each GPU's."""
        now, slot = time.monotonic(), self._runtime.slot
        seconds, self._counted_until = now - self._counted_until, now
        if slot is None:
            return
        rates = gpu_utilisations(self._worker)
        gpus = zip(slot.devices, self._clocks, strict=False)
        for position, (gpu, clock) in enumerate(gpus):
            times = {totals.HELD: seconds, totals.WITH_TASK: clock.take(now)}
            if (rate := rates.get(position)) is not None:
                times |= {totals.READ: seconds, totals.WITH_KERNEL: seconds * rate}
            named = {"index": gpu.index, "uuid": gpu.uuid, "model": gpu.name}
            subject = json.dumps({"host": socket.gethostname(), **named})
            for field, value in times.items():
                # Workers that share a GPU each count for their part of it.
                share = value / slot.workers_per_gpu
                self._worker.digest_metric(counter(field, subject), share)

    def _send_last_counts(self) -> None:
        # The scheduler ignores the heartbeats of a worker that it has told to close.
        unsent = self._worker.digests_total_since_heartbeat
        if self._worker.status is Status.closing:
            counts = {name: unsent.pop(name) for name in totals.own_counters(unsent)}
            self._worker.log_event(totals.LAST_COUNTS, {"counts": counts})

    async def _around(self, proceed: Proceed, ticket: Ticket) -> Any:
        name = self._schedule.name(ticket.key)[:_LONGEST_NAME]
        known, began, run = self._names.get(name), time.monotonic(), None
        is_routine = known and not known.is_due and began < known.began + _FLOOD_SECONDS
        if ticket.needs_memory or not is_routine:
            run = self._runs[ticket] = self._new_run(ticket.key, began)
        if known:
            known.began = began
        # A task that was given no GPU has the first as its current device.
        clocks = [self._clocks[n] for n in ticket.gpus] or self._clocks[:1]
        for clock in clocks:
            if not clock.tasks:
                clock.until = began
            clock.tasks += 1
        try:
            event = await proceed()
        finally:
            for clock in clocks:
                clock.tasks -= 1
                if not clock.tasks:
                    clock.seconds += time.monotonic() - clock.until
            if run:
                del self._runs[ticket]
        if type(event) is not RescheduleEvent:
            entry = known or self._place(name, bool(run and run.peak))
            # Not `digest_metric`, whose other tables would cost every task more.
            self._worker.digests_total_since_heartbeat[entry.counter] += 1
            entry.count += 1
            if run:
                self._note(entry, run)
            entry.is_due = (
                entry.count % _SPOT_CHECK == 0
                or entry.count < _TRUSTED_AFTER
                or entry.peak > 0
            )
        return event

    def _new_run(self, key: Key, began: float) -> _Run:
        if (store := self.store) is None:
            return _Run(began, 0, [])
        inputs = store.device_keys(self._schedule.inputs(key))
        return _Run(began, store.tasks.waits.count, inputs)

    def _place(self, name: str, uses_gpu: bool) -> _Name:
        if name not in self._names:
            if len(self._names) >= (_MOST_NAMES if uses_gpu else _MOST_NAMES // 2):
                return self._others
            # A key may hold a lone surrogate, which msgpack cannot encode.
            text = name.encode(errors="backslashreplace").decode()
            self._names[name] = _Name(text, counter(totals.COUNT, text))
        return self._names[name]

    def _note(self, entry: _Name, run: _Run) -> None:
        add = self._worker.digest_metric
        if run.wait:
            add(counter(totals.WAIT, entry.name), run.wait)
        if run.peak:
            peak = _rounded_up(run.peak)
            entry.latest = time.time() + self._worker.scheduler_delay, peak
            if peak > entry.peak:
                entry.peak = peak
                add(counter(f"{totals.PEAK}{peak}", entry.name), 1)

    def _time_waits(self, call: Callable[[], Any], ticket: Ticket | None) -> Any:
        store, run = self.store, self._runs.get(ticket)
        if store is None or run is None:
            return call()
        waits = store.tasks.waits
        if waits.count != run.waits_before:  # Another thread has loaded its inputs.
            run.wait = time.monotonic() - run.began
        before = waits.in_thread.seconds
        try:
            return call()
        finally:
            run.wait += waits.in_thread.seconds - before

    def _measure(self, call: Callable[[], Any], ticket: Ticket | None) -> Any:
        if (run := self._runs.get(ticket)) is None:
            return call()
        used: dict[int, int] = {}
        if run.inputs and (store := self.store) is not None:
            with suppress(Exception):  # The task's outcome must not depend on this.
                sizes = store.loader.bytes_of(run.inputs)
                used = {gpu.ordinal: n for gpu, n in sizes.items()}
        growth = Growth(driver.own_ordinals(), self.store)
        try:
            with growth:
                return call()
        finally:
            for ordinal, nbytes in growth.peaks.items():
                used[ordinal] = used.get(ordinal, 0) + nbytes
            run.peak = max(used.values(), default=0)


def _rounded_up(nbytes: int) -> int:
    step = 1 << max(0, nbytes.bit_length() - _PEAK_BITS)
    return -(-nbytes // step) * step
