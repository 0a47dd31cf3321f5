"""Close a worker whose GPU has fallen off the bus.

It would otherwise fail every task at once, and so be sent all of them.
"""

from __future__ import annotations

import pickle
from contextlib import suppress
from typing import Any

from distributed import Worker, WorkerPlugin
from tornado.ioloop import PeriodicCallback

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.cuda.nvml import REPAIR_DRIVER
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.runtime.exit_status import fail_command

_NAME = "gpusetup-lost-gpu"
_INTERVAL_MS = 1000


class LostGPUWatch(WorkerPlugin):
    """Looks once a second, and whenever a task fails, from now until `stop`."""

    def __init__(self, worker: Worker, device: Device) -> None:
        self._worker = worker
        self._device = device
        self._error: SetupError | None = None
        self._timer = PeriodicCallback(self._check, _INTERVAL_MS)
        self._timer.start()
        worker.plugins[_NAME] = self

    def stop(self) -> None:
        self._timer.stop()
        self._worker.plugins.pop(_NAME, None)

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if finish == "error":
            self._check()

    async def teardown(self, worker: Worker) -> None:
        # The command runs in the nanny's process, and would end with status 0.
        if self._error and worker.nanny:
            with suppress(OSError):
                await worker.rpc(str(worker.nanny)).run(
                    function=pickle.dumps(fail_command),
                    args=pickle.dumps((self._error,)),
                )

    def _check(self) -> None:
        if not self._timer.is_running() or not _is_lost(self._device):
            return
        self._timer.stop()
        error = SetupError(f"{self._device} is lost, so its worker ends", REPAIR_DRIVER)
        logger.critical("%s", error)
        fail_command(error)
        self._error = error
        # Before the scheduler hears of a failed task, so that it runs elsewhere.
        self._worker.batched_stream.abort()
        self._worker.loop.add_callback(self._worker.close, reason="gpusetup-lost-gpu")


def _is_lost(device: Device) -> bool:
    try:
        driver.free_memory()
    except SetupError:
        # A faulty kernel fails this call too, but that is its task's own error.
        try:
            return all(other.uuid != device.uuid for other in inventory.list_devices())
        except SetupError:
            return True
    return False
