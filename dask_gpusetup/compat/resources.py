"""Change a worker's resources while it runs."""

from __future__ import annotations

from collections.abc import Mapping
from time import time
from typing import TYPE_CHECKING

from distributed.core import Status
from distributed.worker_state_machine import UnpauseEvent

from dask_gpusetup.compat.on_scheduler import check_can_update, update_worker
from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.errors import SetupError

if TYPE_CHECKING:
    from distributed import Worker


def set_resources(worker: Worker, resources: Mapping[str, float]) -> None:
    """Replace the worker's resources locally. `announce` tells the scheduler."""
    state = worker.state
    # A dropped resource stays in `available_resources`, for tasks already sent here.
    for name, quantity in resources.items():
        in_use = sum(
            (task.resource_restrictions or {}).get(name, 0)
            for task in state.all_running_tasks
        )
        state.available_resources[name] = quantity - in_use
    state.total_resources = dict(resources)


async def why_cannot_announce(worker: Worker) -> SetupError | None:
    """Ask the scheduler whether `announce` will work. ``None`` if it will."""
    try:
        await run_remotely(worker.scheduler.run_function, check_can_update)
    except Exception as error:  # whatever the scheduler raises
        return SetupError(
            "the scheduler cannot be told of a running worker's new resources "
            f"({type(error).__name__}: {error})",
            "Allow its `run_function` handler, or give the workers their set-up as "
            "they start: with --preload dask_gpusetup, or setup.nanny_plugin()",
        )
    return None


async def announce(worker: Worker) -> None:
    """Tell the scheduler a running worker's resources and GPU."""
    if worker.status is Status.running:
        # Tasks that are already here may now fit beside those that run.
        worker.handle_stimulus(UnpauseEvent(stimulus_id=f"gpusetup-tags-{time()}"))
    information = await worker.get_startup_information()
    await run_remotely(
        worker.scheduler.run_function,
        update_worker,
        worker.contact_address,
        worker.state.total_resources,
        {key: value for key, value in information.items() if key == "gpu"},
    )
