"""Decide which task has killed a context.

A kernel's error surfaces in whichever CUDA call comes next, which may be another
task's. So failing proves no guilt, even on one thread. What proves it is a *trial*: the
task runs alone, between two waits for the whole context.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dask.typing import Key
from distributed.core import clean_exception, error_message
from distributed.worker_state_machine import ExecuteFailureEvent

from dask_gpusetup.runtime.departure import STIMULUS

#: A task that fails on this many dead contexts is guilty, even if it never ran alone.
_STRIKES = 3


@dataclass(frozen=True)
class Evidence:
    """What is known of a worker's tasks when its context is found dead."""

    #: The tasks that were running, each with the number of times it was a suspect.
    running: Mapping[Key, int]
    #: Those of them that have failed, or have ended on a context that was reset.
    failed: Collection[Key] = ()
    #: The task that was running alone, on trial.
    on_trial: Key | None = None
    #: Whether a task has ended that may well have left kernels queued.
    has_queued_work: bool = False
    #: Whether the worker will be replaced, and whether any other worker is running.
    is_replaced: bool = True
    has_peers: bool = True


def guilty(evidence: Evidence) -> set[Key]:
    """Return the tasks that are to fail. The others that were running are suspects."""
    if evidence.on_trial is not None:
        return {evidence.on_trial}
    # With no replacement, a trial would cost a second worker for good, or never happen.
    is_in_doubt = evidence.has_queued_work and evidence.has_peers
    if not evidence.is_replaced and len(evidence.running) == 1 and not is_in_doubt:
        return set(evidence.failed)
    return {key for key in evidence.failed if evidence.running[key] + 1 >= _STRIKES}


def failure_with_note(
    key: Key, run_id: int, own: ExecuteFailureEvent | None, cause: str, note: str
) -> ExecuteFailureEvent:
    """Return a task's ``own`` failure with a note, or a new one if it has none."""
    error: BaseException = RuntimeError(cause[0].upper() + cause[1:])
    if own:
        traceback = own.traceback.data if own.traceback else None
        _, raised, trace = clean_exception(own.exception.data, traceback)
        error = (raised or error).with_traceback(trace)
    error.add_note(note)
    message = error_message(error)
    if own:
        message["traceback"] = own.traceback
        message["traceback_text"] = own.traceback_text
    return ExecuteFailureEvent.from_exception(
        message,
        key=key,
        run_id=run_id,
        start=own.start if own else None,
        stop=own.stop if own else None,
        stimulus_id=STIMULUS,
    )
