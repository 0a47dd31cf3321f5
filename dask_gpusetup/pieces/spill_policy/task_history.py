"""Predict a task's use of GPU memory from earlier tasks of the same name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dask.typing import Key

from dask_gpusetup.compat.store import WorkerSchedule
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.ledger import Sizes
from dask_gpusetup.spill.running_task import RunningTask

#: How far ahead to look: this many ready tasks, and this many of their inputs.
_MOST_TASKS = 8
_MOST_INPUTS = 64
_MOST_NAMES = 4096


@dataclass
class _Kind:
    #: The device bytes that the last result added; None before there is one.
    added_bytes: Sizes | None = None
    has_run_out: bool = False


class TaskHistory:
    """Decides what to spill and to prefetch while a task runs.

    Room is made for a result as large as the last of its name, and the inputs of the
    next ready tasks are uploaded. Neither happens before one of its name has ended.
    """

    def __init__(self, store: DeviceStore, schedule: WorkerSchedule) -> None:
        self._store = store
        self._schedule = schedule
        self._kinds: dict[str, _Kind] = {}

    def start(self, key: Key, inputs: Sequence[Key], gpu: int | None) -> RunningTask:
        """Begin the copies. ``gpu`` is the task's own, on a worker with several."""
        store, kind = self._store, self._kind(key)
        upcoming: list[Key] = []
        is_known = kind.added_bytes is not None and not kind.has_run_out
        if is_known and (store.has_spilled or store.tier.undecoded):
            ahead = self._schedule.upcoming_inputs(_MOST_TASKS, _MOST_INPUTS)
            upcoming = [k for k in store.device_keys(ahead) if k not in inputs]
        expected = kind.added_bytes or {}
        if gpu is not None and len(expected) == 1 and gpu < len(store.tier.accounts):
            expected = {store.tier.accounts[gpu]: sum(expected.values())}
        return store.tasks.start(key, inputs, expected, upcoming)

    def finish(self, key: Key, added_bytes: Sizes) -> None:
        self._kind(key).added_bytes = added_bytes

    def ran_out_of_memory(self, key: Key) -> None:
        """Remember that for its name. Only this method is safe on a task's thread."""
        self._kind(key).has_run_out = True

    def has_run_out(self, key: Key) -> bool:
        return self._kind(key).has_run_out

    def adds_memory(self, key: Key) -> bool:
        return bool(self._kind(key).added_bytes)

    def may_add_memory(self, key: Key) -> bool:
        """As `adds_memory`, but also true while nothing is known."""
        return self._kind(key).added_bytes != {}

    def _kind(self, key: Key) -> _Kind:
        name = self._schedule.name(key)
        if (kind := self._kinds.get(name)) is None:
            if len(self._kinds) >= _MOST_NAMES:
                self._kinds.clear()
            kind = self._kinds[name] = _Kind()
        return kind
