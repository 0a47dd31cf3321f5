"""How a worker leaves its cluster after a fault, or to be replaced.

It loses nothing that can be saved, and no task is blamed: Dask counts a worker's death
against each task that was assigned to it, unless the scheduler was told to expect it.
"""

from __future__ import annotations

import asyncio
import pickle
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.core import Status

from dask_gpusetup.compat.on_nanny import expect_exit
from dask_gpusetup.compat.plugins import has_joined
from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.exit_status import fail_command, fail_nanny
from dask_gpusetup.runtime.hand_over import STIMULUS, move_to_peers
from dask_gpusetup.runtime.hook_list import HookList
from dask_gpusetup.runtime.replies import ReplyHook
from dask_gpusetup.runtime.slot_queue import keep_for_replacement

KeysOf = Callable[[Worker], set[Key]]

#: The topic under which ``client.get_events`` lists why workers have left.
TOPIC = "gpusetup-health"
#: Tells the scheduler's plugin that a worker like the one that leaves will join.
_RESTART = "gpusetup-restart"
_ANSWER_SECONDS = 30
_FOR_ACTORS = (
    "It stays for its actors, and takes no tasks. Release them, or end them with "
    "client.{method}([{address!r}])"
)
_FOR_RESULTS = (
    "It stays for the results that only it has, and takes no tasks. Release them, or "
    "start another worker"
)


def stop_taking_tasks(worker: Worker) -> None:
    if worker.status in (Status.running, Status.paused):
        worker.status = Status.closing_gracefully


def resume_taking_tasks(worker: Worker) -> None:
    if worker.status is Status.closing_gracefully:
        worker.status = Status.running


def hand_back_tasks(worker: Worker) -> None:
    """Take no more tasks, and have the scheduler place those that have not begun."""
    stop_taking_tasks(worker)
    for key, task in worker.state.tasks.items():
        if task.state in ("waiting", "ready", "constrained"):
            _send(worker, op="reschedule", key=key)


def is_closing(worker: Worker) -> bool:
    return worker.status in (Status.closing, Status.closed)


def warn_clients(worker: Worker, text: str) -> None:
    worker.log_event("warn", f"Worker {worker.name}: {text}")


class Departure:
    """Takes one worker out of its cluster. It is used on the event loop."""

    def __init__(self, worker: Worker, replies: HookList[ReplyHook]) -> None:
        self._worker = worker
        self._replies = replies
        #: While the worker has to stay: why, and what the user can do about it.
        self.why_it_stays = ""
        self._has_asked_nanny = False

    async def leave(
        self,
        cause: str,
        error: Exception | None = None,
        *,
        keep: Sequence[Device] = (),
        unreadable: KeysOf | None = None,
        is_optional: bool = False,
    ) -> None:
        """Stop taking tasks, hand the results on, unregister, and close.

        With an ``error`` the nanny closes too, and their command fails with it. Without
        one the nanny starts a new worker, for which the GPUs ``keep`` are kept.

        While leaving would end an actor or lose a result, the worker stays and tells
        the clients. If leaving ``is_optional``, it goes back to work instead. The
        results that ``unreadable`` names are given up, and so computed again.
        """
        worker = self._worker
        action = "renew" if is_optional else "leave" if error else "restart"
        self._has_asked_nanny = False
        with ExitStack() as until_closed:
            try:
                if has_joined(worker):
                    stop_taking_tasks(worker)
                    lost = unreadable(worker) if unreadable else set()
                    self._give_up(lost, until_closed)
                    await _announce(worker, action, cause)
                    if not await self._hand_on(action, cause, lost):
                        return
                    if error:
                        warn_clients(worker, f"It leaves for good: {error}")
            except Exception:
                # A worker that stayed after this would never take a task again.
                if is_closing(worker):
                    return
                if is_optional:
                    resume_taking_tasks(worker)
                    raise
                logger.exception("The worker leaves without handing its results on")
            try:
                if error:
                    logger.critical("The worker ends: %s", error)
                    await _fail(worker, error)
                else:
                    logger.warning("The worker is replaced: %s.", cause)
                    await _ask_for_successor(worker, keep)
            except RuntimeError:
                # A worker that something else has closed meanwhile cannot connect.
                if not is_closing(worker):
                    raise
            await worker.close(executor_wait=False, reason=f"gpusetup-{action}")

    def _give_up(self, lost: set[Key], until_closed: ExitStack) -> None:
        """Tell the scheduler that these results are gone, and stop serving them."""

        async def get_data(
            stock: Any, comm: Any, keys: Collection[Key], **rest: Any
        ) -> Any:
            return await stock(comm, keys=[k for k in keys if k not in lost], **rest)

        until_closed.enter_context(self._replies.adding(Stage.CONTEXT, get_data))
        for key in lost:
            _send(self._worker, op="release-worker-data", key=key)

    async def _hand_on(self, action: str, cause: str, lost: set[Key]) -> bool:
        """Return once the worker may close, or ``False`` if it is not to."""
        worker, deadline = self._worker, time.monotonic() + _ANSWER_SECONDS
        while not is_closing(worker):
            if worker.state.in_flight_workers and time.monotonic() < deadline:
                why = self.why_it_stays  # What is arriving may become the only copy.
            elif worker.state.actors:
                method = "restart_workers" if action == "restart" else "retire_workers"
                why = _FOR_ACTORS.format(method=method, address=worker.contact_address)
            elif await self._moves_results(action, lost):
                return not is_closing(worker)
            else:
                why = _FOR_RESULTS
            if why and action == "renew":
                resume_taking_tasks(worker)
                return False
            if why != self.why_it_stays:
                self.why_it_stays = why
                logger.error("The worker cannot go on: %s. %s.", cause, why)
                warn_clients(worker, f"{cause}. {why}.")
            hand_back_tasks(worker)
            # Dask tells a worker neither of a new peer nor of an actor's release.
            await asyncio.sleep(0.5)
        return False

    async def _moves_results(self, action: str, lost: set[Key]) -> bool:
        """Try to hand on the results that only this worker has."""
        worker, is_hopeless = self._worker, False
        try:
            # Before a restart, the nanny takes what the peers do not take soon.
            seconds = 3 if action == "restart" else 60
            if await move_to_peers(worker, worker.state.nbytes, seconds):
                return True
        except TimeoutError:  # as for a result that cannot be pickled
            is_hopeless = action == "leave"
        tasks = worker.state.tasks
        left = {k: tasks[k].nbytes or 0 for k in worker.data if k not in lost}
        if left and action != "leave" and not self._has_asked_nanny:
            self._has_asked_nanny = True
            try:
                return await _leave_with_caretaker(worker, left, action == "renew")
            except (OSError, RuntimeError) as error:  # a full disk, or a failed start
                logger.error("The nanny cannot keep the results: %r", error)
        return not left or is_hopeless


def _send(worker: Worker, /, **message: Any) -> None:
    worker.batched_send({**message, "stimulus_id": STIMULUS})


async def _announce(worker: Worker, action: str, cause: str) -> None:
    worker.log_event(TOPIC, {"action": action, "reason": cause})
    await flush(worker)


async def flush(worker: Worker) -> None:
    """Wait until the scheduler has acted on all that the worker has sent in a batch."""
    # A request takes another connection, and could overtake those messages.
    mark, topic = uuid.uuid4().hex, f"{TOPIC}-marks"
    worker.log_event(topic, mark)
    with suppress(OSError, ValueError):  # a timeout, or a blocked handler
        async with asyncio.timeout(_ANSWER_SECONDS):
            while mark not in str(await worker.scheduler.events(topic=topic)):
                await asyncio.sleep(0.01)


async def _leave_with_caretaker(
    worker: Worker, sizes: dict[Key, int], needs_all: bool
) -> bool:
    """Move the results into the nanny's process, which keeps them during a restart.

    With ``needs_all``, return False and change nothing if one of them cannot move.
    """
    from dask_gpusetup.runtime.caretaker import take_over  # Few workers ever need it.

    nanny = worker.rpc(str(worker.nanny))
    name, address, kept = await run_remotely(
        nanny.run, take_over, worker.address, sizes
    )
    if needs_all and set(worker.data).difference(kept):
        await nanny.plugin_remove(name=name)
        return False
    # Send these in one batch, or Dask could drop the new copies as surplus replicas.
    _send(worker, op="add-keys", worker=address, keys=kept)
    for key in kept:
        _send(worker, op="release-worker-data", key=key)
    return True


async def _ask_for_successor(worker: Worker, devices: Sequence[Device]) -> None:
    # A heartbeat that finds the worker gone from the scheduler would close the nanny.
    nanny, worker.nanny = worker.rpc(str(worker.nanny)), None
    if devices:
        await keep_for_replacement(nanny.run, devices)
    await _unregister(worker, _RESTART)
    with suppress(OSError, ValueError):  # The nanny restarts a worker unasked too.
        await run_remotely(nanny.run, expect_exit, _RESTART)


async def _fail(worker: Worker, error: Exception) -> None:
    fail_command(error)
    if worker.nanny:
        # The command runs in the nanny's process, and would end with status 0.
        with suppress(OSError, ValueError):
            await worker.rpc(str(worker.nanny)).run(
                function=pickle.dumps(fail_nanny), args=pickle.dumps((error,))
            )
    if has_joined(worker):
        await _unregister(worker, STIMULUS)


async def _unregister(worker: Worker, stimulus_id: str) -> None:
    await flush(worker)
    worker.periodic_callbacks["heartbeat"].stop()
    # The scheduler answers with an order to close, which would wait for running tasks.
    worker.stream_handlers["close"] = lambda **_: None
    try:
        await worker.scheduler.unregister(
            address=worker.contact_address, expected=True, stimulus_id=stimulus_id
        )
    except OSError as error:
        logger.warning("The scheduler was not told that this worker leaves: %s", error)
