"""Make a failed start the last thing that ``dask worker`` says.

Left to Dask, the command ends with "Nanny failed to start", and the cause is some
hundred lines further up. When it was a restart that failed, the status is even 0.
"""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any

import click
import tblib.pickling_support

_WORKER_COMMANDS = ("distributed.cli.", "dask_cuda.", "dask_gpusetup.")
_GRACE_SECONDS = 5


def end_command_with(error: Exception) -> None:
    """Have the command that started this worker, if any did, fail with ``error``."""
    vars(error)["_last_word"] = _LastWord(f"{type(error).__name__}: {error}")
    # The nanny is sent Dask's RuntimeError, which plain pickle parts from its cause.
    tblib.pickling_support.install(RuntimeError)


class _LastWord:
    """Rides on the error to the nanny's process, and takes effect on both sides."""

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
            context.call_on_close(self._say)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,)

    def _say(self) -> None:
        # The command's other workers end with it, and must not log after this.
        for child in multiprocessing.active_children():
            child.terminate()
        for child in multiprocessing.active_children():
            child.join(_GRACE_SECONDS)
        raise SystemExit(self.message)
