"""Hand a worker's results on before its batch job reaches its time limit.

Dask's ``--lifetime`` cannot do this. It counts from each start of a worker's process,
lets the workers of one job hand results to each other, and closes a worker even when
nobody has taken its results. Here the job's script notes when the job began, so all of
its workers, whenever they start, have one deadline. An *heir* is a worker that still
takes tasks after that. Without one, a worker works on until the job is killed.
"""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import NamedTuple

from dask.typing import Key
from distributed import Worker

from dask_gpusetup.compat.on_nanny import plugin_modules
from dask_gpusetup.compat.plugins import has_joined
from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.errors import ConfigError, logger
from dask_gpusetup.runtime.hand_over import CARETAKER_PREFIX, move_to_peers, peers

#: When the job began, in seconds since the epoch, and for how many it may run.
START_VARIABLE, WALLTIME_VARIABLE = "GPUSETUP_JOB_START", "GPUSETUP_WALLTIME"
# Slurm 23.02 and later. Unlike the script, it knows of `sbatch --time`.
_SLURM_END = "SLURM_JOB_END_TIME"
# In the scheduler's metadata: each worker's `Deadline`, by its address.
_DEADLINES = "gpusetup-deadlines"
_REASON = "gpusetup-walltime"
# Dask tells a worker neither of a new peer nor of its last task's end.
_POLL_SECONDS = 1
_NOBODY = (
    "A job is near its time limit, and no worker outlasts it. Its results will be lost "
    "unless you start another job, or gather them."
)


class Deadline(NamedTuple):
    """When to start moving results, and when the job ends, as Unix times."""

    hand_over: float
    end: float


def job_deadline() -> Deadline | None:
    """The deadline of the job that this process is in, if its script has set one."""
    limit = _SLURM_END if _SLURM_END in os.environ else WALLTIME_VARIABLE
    if not (os.environ.get(START_VARIABLE) and os.environ.get(limit)):
        return None
    start = _seconds(START_VARIABLE)
    length = _seconds(limit) - (start if limit == _SLURM_END else 0)
    margin = min(max(length / 10, 30), 600, length / 2)
    return Deadline(start + length - margin, start + length)


def _seconds(name: str) -> int:
    if not (text := os.environ[name]).isdecimal():
        raise ConfigError(f"{name}={text!r} is not whole seconds. Write it like 3600.")
    return int(text)


def leave_before_job_ends(worker: Worker, on_close: ExitStack) -> None:
    """If the worker's job has a time limit, watch it until ``on_close`` is closed."""
    if deadline := job_deadline():
        task = asyncio.ensure_future(_JobEnd(worker, deadline).run())
        on_close.callback(task.cancel)


class _JobEnd:
    def __init__(self, worker: Worker, deadline: Deadline) -> None:
        self._worker, self._deadline = worker, deadline
        #: The results that other workers were last found to have.
        self._handed_on: set[Key] = set()

    async def run(self) -> None:
        worker = self._worker
        while not has_joined(worker):  # It may be waiting for a GPU.
            await asyncio.sleep(_POLL_SECONDS / 10)
        try:
            await worker.scheduler.set_metadata(
                keys=[_DEADLINES, worker.contact_address], value=list(self._deadline)
            )
        except (OSError, ValueError) as error:  # The second is for a blocked handler.
            logger.warning("The job's time limit cannot be watched: %r", error)
            return
        await asyncio.sleep(self._deadline.hand_over - time.time())
        await self._wait_for_heir()
        logger.warning("The job is near its time limit, so the worker leaves.")
        await self._leave()

    async def _peers(self) -> dict[str, float]:
        """When each of the other workers that take tasks is to begin its hand-over."""
        running = await peers(self._worker)
        known = await self._worker.scheduler.get_metadata(keys=[_DEADLINES], default={})
        # An entry of a job that is over may be for an address that is in use again.
        due = {at: first for at, (first, end) in known.items() if end > time.time()}
        return {address: due.get(address, math.inf) for address in running}

    async def _heirs(self) -> set[str]:
        """The workers that will still take tasks when this job has ended."""
        found = await self._peers()
        return {address for address in found if found[address] > self._deadline.end}

    async def _wait_for_heir(self) -> None:
        before: set[str] = set()
        has_warned = False
        while True:
            with suppress(OSError):
                # Look twice: one that has just joined has not yet noted its deadline.
                if (heirs := await self._heirs()) & before:
                    return
                before = heirs
                if not (heirs or has_warned) and len(self._worker.data):
                    has_warned = True
                    self._worker.log_event("warn", _NOBODY)
            await asyncio.sleep(_POLL_SECONDS)

    async def _leave(self) -> None:
        from dask_gpusetup.runtime import departure  # Most workers never need it.

        # Dask gives results to any worker that takes tasks. So first let those that end
        # with this one stop too, but not for long: one of them may hang.
        first, end = self._deadline
        together = first + (end - first) / 10
        patience = time.time() + (end - first) / 5
        while not departure.is_closing(self._worker):
            departure.hand_back_tasks(self._worker)
            # Try again after a timeout on a result, or if an heir has gone.
            with suppress(OSError, ValueError):
                others = (await self._peers()).values()
                if time.time() > patience or all(due > together for due in others):
                    await self._try_to_leave()
            await asyncio.sleep(_POLL_SECONDS)

    async def _try_to_leave(self) -> None:
        worker, state = self._worker, self._worker.state
        is_busy = bool(state.all_running_tasks or state.in_flight_workers)
        if is_busy or state.actors:
            # Do not wait with the other results: the job may end before the task.
            if (keys := set(worker.data)) - self._handed_on and await self._copy(keys):
                self._handed_on = keys
        elif await move_to_peers(worker, state.nbytes) and not await self._is_needed():
            await worker.scheduler.retire_workers(
                workers=[worker.contact_address],
                close_workers=True,
                stimulus_id=_REASON,
            )

    async def _copy(self, keys: Collection[Key]) -> bool:
        worker = self._worker
        if not worker.state.actors:
            return await move_to_peers(worker, worker.state.nbytes)
        # Dask retires no worker that has an actor, and so moves none of its results.
        heirs = list(await self._heirs())
        with suppress(KeyError):  # One of them has just been released.
            await worker.scheduler.replicate(
                keys=list(keys), n=1, workers=heirs, delete=False
            )
            return True
        return False

    async def _is_needed(self) -> bool:
        """Whether the nanny, which closes too, holds an earlier worker's results."""
        if not self._worker.nanny:
            return False
        nanny = self._worker.rpc(str(self._worker.nanny))
        plugins = await run_remotely(nanny.run, plugin_modules)
        return any(name.startswith(CARETAKER_PREFIX) for name in plugins)
