"""Prefetching the next tasks' inputs, and spilling to make room, while a task runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dask.typing import Key

from dask_gpusetup.spill import fences
from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.ledger import Account, Sizes, totals
from dask_gpusetup.spill.loader import Loader
from dask_gpusetup.spill.prefetcher import Prefetcher

#: The fraction of the limit that may be prefetched. More would evict values that are
#: needed soon, and hide no more copy time.
_SHARE = 0.5


class Lookahead:
    """Keeps what tasks are expected to need, and has it ready before they ask.

    Nothing here exceeds the limit, or raises. What fails is done again on demand. Its
    state needs no lock: each part is replaced or copied in one step.
    """

    def __init__(self, tier: DeviceTier, evictor: Evictor, loader: Loader) -> None:
        self._tier = tier
        self._evictor = evictor
        self._loader = loader
        self.prefetcher = Prefetcher(tier, evictor, loader)
        #: The tasks that have been allowed to start, and have not ended.
        self.executing: set[Key] = set()
        #: The value that was stored last, whose dependents may not be known yet.
        self.newest: Key | None = None
        #: The device bytes that each running task is expected to add.
        self._expected: dict[Key, Sizes] = {}
        #: The inputs of the next tasks that there is room for, the first needed first.
        self._wanted: list[Key] = []

    def expect(self, key: Key, sizes: Sizes) -> None:
        """Keep room for the result of a task. With no ``sizes``, stop keeping it."""
        if sizes:
            self._expected[key] = sizes
        else:
            self._expected.pop(key, None)

    def plan(self, inputs: Sequence[Key], upcoming: Sequence[Key]) -> None:
        """Choose ``upcoming`` keys to prefetch while a task with ``inputs`` runs."""
        tier, loader, wanted = self._tier, self._loader, []
        if upcoming:
            needed = Counter(loader.bytes_of(inputs)) + Counter(self._results())
            fetched: Counter[Account] = Counter()
            for key in upcoming:
                needed.update(sizes := loader.bytes_of([key]))
                # A prefetched value has its spilled form until a task reads it.
                entry = tier.entries.get(key)
                fetched.update({} if entry and not entry.spilled else sizes)
                most = {gpu: gpu.limit.nbytes or 0 for gpu in sizes}
                if any(
                    needed[g] > n or fetched[g] > n * _SHARE for g, n in most.items()
                ):
                    break
                wanted.append(key)
        self._wanted = wanted

    def start(self, *, is_alone: bool) -> None:
        """Start the copies that are to run beside a task, on its thread.

        The memory is allocated before the task runs, so that this does not race with
        the task's allocations, and the copies need not wait for the task's kernels.
        """
        allocated = self._prefetch()
        fences.record(is_alone=is_alone)
        if allocated:
            self._tier.background.later("prefetch", self.prefetcher.fill, allocated)
        if not self._evictor.reserve({}, evict=False, forecast=self):
            self._tier.background.later("spill", self._make_room)

    def _prefetch(self) -> list[Key]:
        wanted = self._wanted
        return self.prefetcher.allocate(wanted, self._results()) if wanted else []

    def _make_room(self) -> None:
        self._evictor.reserve({}, spare=self, forecast=self)

    def _results(self) -> Sizes:
        return totals(
            n for each in self._expected.copy().values() for n in each.items()
        )

    def needs(self, account: Account) -> int:
        """The bytes of the expected results and the wanted inputs, on one GPU."""
        coming = [self._results(), *map(self.prefetcher.missing_bytes, self._wanted)]
        return sum(sizes.get(account, 0) for sizes in coming)

    def after_spill(self) -> None:
        """Prefetch into the room that a spill has just made, if no task is executing.

        The fence is recorded at once, or the prefetch would wait for the next spill.
        """
        if not self.executing and (allocated := self._prefetch()):
            fences.record(is_alone=not self.executing)
            self._tier.background.later("prefetch", self.prefetcher.fill, allocated)

    def __contains__(self, key: object) -> bool:
        """Whether ``key`` is about to be needed, and so must not leave early."""
        return key == self.newest or key in self._wanted
