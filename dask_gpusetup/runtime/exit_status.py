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


def fail_command(error: Exception) -> None:
    """Have the command that started this worker, if any did, fail with ``error``."""
    vars(error)["_exit_message"] = _ExitMessage(f"{type(error).__name__}: {error}")
    # The nanny is sent Dask's RuntimeError, which plain pickle parts from its cause.
    tblib.pickling_support.install(RuntimeError)


def spare_command(error: Exception) -> None:
    """Take `fail_command` back, in the process of a nanny's worker."""
    vars(error).pop("_exit_message", None)


class _ExitMessage:
    """Makes a running worker command exit with ``message``, when it is built.

    It is pickled with the error, so it is built again in the nanny's process, which is
    where the command runs.
    """

    def __init__(self, message: str) -> None:
        self.message = message
        context = click.get_current_context(silent=True)
        if context is None or "gpusetup.failed" in context.meta:
            return
        module = getattr(context.command.callback, "__module__", "")
        # Batch jobs run `python -m distributed.cli.dask_worker`, which is "__main__".
        if spec := getattr(sys.modules.get(module), "__spec__", None):
            module = spec.name
        if module.startswith(_WORKER_COMMANDS):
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
