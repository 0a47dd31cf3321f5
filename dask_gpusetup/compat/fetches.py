"""End a worker's fetch of a key that it cannot receive, and fail the waiting tasks.

Dask has no way to do so: it leaves the tasks that need the key waiting for ever
(dask/distributed#6705), or asks again without end if the key is left out of a reply.
"""

from __future__ import annotations

import time
from collections.abc import Collection

from dask.typing import Key
from distributed import Worker
from distributed.core import error_message

from dask_gpusetup.compat import private, private_imports

with private_imports():
    from distributed.worker_state_machine import FreeKeysEvent, TaskErredMsg


def is_in_flight(worker: Worker, keys: Collection[Key], peer: str) -> bool:
    """Whether ``gather_dep`` is fetching exactly these keys from ``peer``."""
    return bool(private(worker.state, "in_flight_workers").get(peer) == set(keys))


def incoming_bytes(worker: Worker) -> int:
    """The size of all that the worker has asked its peers for, and not yet got."""
    return int(private(worker.state, "transfer_incoming_bytes"))


def is_awaited(worker: Worker, key: Key) -> bool:
    """Whether a task on this worker waits for ``key``."""
    task = private(worker.state, "tasks").get(key)
    return bool(task and task.waiters)


def give_up(worker: Worker, key: Key, error: Exception) -> None:
    """Fail the tasks that wait for a key in flight, and stop wanting it.

    The scheduler hears of an ordinary failure of each task, so ``retries`` applies.
    """
    fetched = private(worker.state, "tasks").get(key)
    if fetched is None or fetched.state != "flight":  # cancelled, or to be computed
        return
    stimulus_id, cause = f"fetch-failed-{time.time()}", error_message(error)
    for task in fetched.waiters:
        message = TaskErredMsg(
            key=task.key,
            run_id=task.run_id,
            exception=cause["exception"],
            traceback=cause["traceback"],
            exception_text=cause["exception_text"],
            traceback_text=cause["traceback_text"],
            thread=None,
            startstops=[],
            stimulus_id=stimulus_id,
        )
        private(worker, "batched_send")(message.to_dict())
    keys = [key, *(task.key for task in fetched.waiters)]
    event = FreeKeysEvent(keys=keys, stimulus_id=stimulus_id)
    private(worker, "handle_stimulus")(event)
