"""What a store does as a task starts and ends."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from dask.typing import Key

from dask_gpusetup.runtime.device_memory import DeviceMemories
from dask_gpusetup.spill import fences
from dask_gpusetup.spill.captures import Graph
from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.fences import Fence
from dask_gpusetup.spill.ledger import Sizes, can_ever_fit, note_arrival
from dask_gpusetup.spill.lookahead import Lookahead
from dask_gpusetup.spill.statistics import Traffic
from dask_gpusetup.spill.stored_value import Contents


class Result(NamedTuple):
    """What a task's thread has found out about its result, for storing it."""

    identity: int
    contents: Contents
    fence: Fence | None


class RunningTask:
    """One attempt at a task, whose device ``inputs`` have been handed out.

    `begin` and `end` are called on the task's thread, and `close` on the event loop.
    A task that has no thread gets only `close`.
    """

    def __init__(
        self,
        key: Key,
        inputs: Sequence[Key],
        tier: DeviceTier,
        evictor: Evictor,
        lookahead: Lookahead,
        waits: Traffic,
    ) -> None:
        self._key = key
        self._inputs = inputs
        self._tier = tier
        self._evictor = evictor
        self._lookahead = lookahead
        self._waits = waits
        self.result: Result | None = None
        #: The device bytes that its result adds to the store's, once it has ended.
        self.added_bytes: Sizes = {}
        self._had_company = bool(lookahead.executing)
        self._stored_bytes = 0
        lookahead.executing.add(key)
        entries = (tier.entries.get(name) for name in inputs)
        self._values = [entry.value for entry in entries if entry]

    def begin(self) -> None:
        """Start the copies that are to run beside the task."""
        tier = self._tier
        tier.background.empty_trash()
        self._stored_bytes = tier.ledger.device_bytes
        if tier.entries:
            self._lookahead.start(is_alone=self._is_alone())

    def end(self, value: object, graphs: list[Graph], memories: DeviceMemories) -> None:
        """Mark the end of the task's GPU work, and make room for its result, if any.

        ``graphs`` are the CUDA graphs it captured. ``memories`` tells how many device
        bytes are in use, in the store or not.
        """
        tier = self._tier
        contents = tier.examine(self._key, value)
        if contents.is_sampled:
            # A large value is searched in full only if new memory could be in it.
            nbytes = max(0, memories.used() - tier.ledger.device_bytes)
            if nbytes > tier.unexplained_bytes:
                contents = tier.examine(self._key, value, whole=True)
            if contents.spans is None:
                tier.unexplained_bytes = nbytes
        if graphs:
            contents = contents._replace(graphs=tuple(graphs))
        fence = None
        if self._inputs or contents.spans is not None:
            self._note_use(contents.graphs)
            fence = fences.upcoming() if contents.needs_fence() else fences.NEEDLESS
            fences.record(is_alone=self._is_alone())
        self.result = Result(id(value), contents, fence)
        sizes = self.added_bytes = tier.ledger.new_bytes(contents.spans or {})
        self._lookahead.expect(self._key, sizes)
        note_arrival(sizes)
        reserve = functools.partial(self._evictor.reserve, sizes, allocated=True)
        # A result above the limit is itself the first to leave, once it is stored.
        if sizes and not reserve(evict=False) and can_ever_fit(sizes):
            with self._waits.record(0):
                reserve()

    @property
    def had_company(self) -> bool:
        """Whether other tasks ran as it started, or do now."""
        return self._had_company or len(self._lookahead.executing) > 1

    def idle_bytes(self) -> int:
        """The most that spilling other values could have freed for this task."""
        stored = max(self._stored_bytes, self._tier.ledger.device_bytes)
        return max(0, stored - self._tier.kept_bytes(self._inputs))

    def close(self, *unwanted: object) -> None:
        """End the attempt. For a cancelled task, ``unwanted`` is its result.

        That result and the inputs are then freed in the background, off the event loop.
        """
        if unwanted:
            self._tier.background.discard((unwanted, self._values))
        self._values = []
        self._lookahead.executing.discard(self._key)
        if self._inputs:
            self._note_use()

    def _note_use(self, graphs: tuple[Graph, ...] = ()) -> None:
        inputs, self._inputs = self._inputs, ()
        self._tier.note_task(inputs, graphs)

    def _is_alone(self) -> bool:
        return len(self._tier.schedule.running()) <= 1
