"""Make a worker's error the last line and the exit status of ``dask worker``.

Left to Dask, the command ends with "Nanny failed to start", and the cause is some
hundred lines further up. When it was a restart that failed, the status is even 0.
"""

from __future__ import annotations

import logging
import multiprocessing
import sys
from typing import Any

import click
import tblib.pickling_support

_WORKER_COMMANDS = ("distributed.cli.", "dask_cuda.", "dask_gpusetup.")
_GRACE_SECONDS = 5
_FAILURE = "_gpusetup_failure"


def fail_command(error: Exception) -> None:
    """Have the command that started this worker, if any did, fail with ``error``."""
    vars(error)["_exit_message"] = _ExitMessage(f"{type(error).__name__}: {error}")
    # The nanny gets Dask's RuntimeError, and plain pickle would drop its `__cause__`.
    tblib.pickling_support.install(RuntimeError)


def fail_nanny(error: Exception, dask_worker: object) -> None:
    """`fail_command` in a nanny's process. The nanny keeps the error too."""
    fail_command(error)
    vars(dask_worker)[_FAILURE] = error


def failure_of(nanny: object) -> Exception | None:
    """Return the error with which a nanny's worker left, after its start returned."""
    error: Exception | None = getattr(nanny, _FAILURE, None)
    return error


def is_worker_command() -> bool:
    """Return whether this thread runs a command whose job is to run workers."""
    context = click.get_current_context(silent=True)
    module = getattr(context.command.callback, "__module__", "") if context else ""
    # Batch jobs run `python -m distributed.cli.dask_worker`, which is "__main__".
    if spec := getattr(sys.modules.get(module), "__spec__", None):
        module = spec.name
    return module.startswith(_WORKER_COMMANDS)


def spare_command(error: Exception) -> None:
    """Undo `fail_command` in a nanny's worker, before the error reaches the nanny."""
    vars(error).pop("_exit_message", None)


class _ExitMessage:
    """Makes a running worker command exit with ``message``, when it is built.

    It is pickled with the error, so it is built again in the nanny's process, which is
    where the command runs.
    """

    def __init__(self, message: str) -> None:
        self.message = message
        context = click.get_current_context(silent=True)
        if context and is_worker_command() and "gpusetup.failed" not in context.meta:
            context.meta["gpusetup.failed"] = True
            context.call_on_close(self._exit)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,)

    def _exit(self) -> None:
        # The command's other workers end with it, and must not log after this.
        for child in multiprocessing.active_children():
            child.terminate()
        for child in multiprocessing.active_children():
            child.join(_GRACE_SECONDS)
        # Dask would log, at exit, any child that a nanny has started meanwhile.
        logging.disable()
        raise SystemExit(self.message)
