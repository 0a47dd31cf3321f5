"""Change a worker's resources while it runs."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from time import time
from typing import TYPE_CHECKING, Any

from distributed.core import Status, clean_exception
from distributed.protocol.pickle import dumps
from distributed.worker_state_machine import UnpauseEvent

if TYPE_CHECKING:
    from distributed import Worker


def set_resources(worker: Worker, resources: Mapping[str, float]) -> None:
    """Make ``resources`` all that the worker has, here but not yet on the scheduler."""
    state = worker.state
    # What is dropped stays available, for the tasks that were already sent here.
    for name, quantity in resources.items():
        in_use = sum(
            (task.resource_restrictions or {}).get(name, 0)
            for task in state.all_running_tasks
        )
        state.available_resources[name] = quantity - in_use
    state.total_resources = dict(resources)


async def announce(worker: Worker) -> None:
    """Tell the scheduler a running worker's resources and GPU.

    ``Worker.set_resources`` cannot drop a resource, zeroes the count of those in
    use, and leaves the tasks that wait for a new one asleep.
    """

    # Nested, so that it travels by value to a scheduler without this package.
    def update(
        address: str, resources: dict[str, float], gpu: Any, dask_scheduler: Any
    ) -> None:
        state = dask_scheduler.workers.get(address)
        if state is None:
            return
        state.extra.pop("gpu", None)
        state.extra.update(gpu)
        in_use = dict(state.used_resources)
        dask_scheduler.remove_resources(address)
        state.resources.clear()
        dask_scheduler.add_resources(address, resources)
        state.used_resources.update(in_use)
        dask_scheduler.check_idle_saturated(state)
        if state in dask_scheduler.running:
            woken = dask_scheduler.bulk_schedule_unrunnable_after_adding_worker(state)
            stimulus = f"gpusetup-tags-{address}"
            dask_scheduler.transitions(woken, stimulus)
            dask_scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus)

    if worker.status is Status.running:
        # Tasks that are already here may now fit beside those that run.
        worker.handle_stimulus(UnpauseEvent(stimulus_id=f"gpusetup-tags-{time()}"))
    information = await worker.get_startup_information()
    gpu = {key: value for key, value in information.items() if key == "gpu"}
    resources = worker.state.total_resources
    await run_on_scheduler(
        worker.scheduler, update, worker.contact_address, resources, gpu
    )


async def run_on_scheduler(
    connection: Any, function: Callable[..., Any], *args: Any
) -> Any:
    """``Client.run_on_scheduler``, for whoever has an RPC connection and no client."""
    response = await connection.run_function(
        function=dumps(function), args=pickle.dumps(args), kwargs=pickle.dumps({})
    )
    if response["status"] == "error":
        _, error, _ = clean_exception(**response)
        assert error is not None
        raise error
    return response["result"]
