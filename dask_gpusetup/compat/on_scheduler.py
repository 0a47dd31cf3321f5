"""Functions that run on the scheduler, to do what it has no handler for.

A worker sends this module as source text, so it imports nothing of this package.
"""

from __future__ import annotations

from typing import Any

#: A key that a worker puts in a task's metadata if the result holds device data.
ON_DEVICE = "gpusetup-on-device"


def check_can_update(dask_scheduler: Any) -> None:
    """Raise `AttributeError` if the scheduler lacks what `update_worker` calls."""
    for name in (
        "add_resources",
        "remove_resources",
        "check_idle_saturated",
        "bulk_schedule_unrunnable_after_adding_worker",
        "stimulus_queue_slots_maybe_opened",
    ):
        getattr(dask_scheduler, name)


def update_worker(
    address: str, resources: dict[str, float], gpu: dict[str, Any], dask_scheduler: Any
) -> None:
    """Replace a worker's resources, and what the dashboard knows of its GPU.

    ``Worker.set_resources`` cannot drop a resource, zeroes the count of those in use,
    and leaves the tasks that wait for a new one asleep.
    """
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


def move_plugin_to_end(name: str, dask_scheduler: Any) -> None:
    """Put a worker plugin last. Registering its name again keeps its old place."""
    plugins = dask_scheduler.worker_plugins
    if name in plugins:
        plugins[name] = plugins.pop(name)


def nanny_plugins(dask_scheduler: Any) -> dict[str, bytes]:
    return dict(dask_scheduler.nanny_plugins)


def has_nanny_plugin(name: str, dask_scheduler: Any) -> bool:
    return name in dask_scheduler.nanny_plugins
