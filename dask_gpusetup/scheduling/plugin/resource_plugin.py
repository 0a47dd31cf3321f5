"""The scheduler plugin itself: its hooks, its handlers, and its removal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from distributed.core import Status
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import Scheduler, WorkerState
from tornado.ioloop import PeriodicCallback

from dask_gpusetup.compat import private
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.errors import SetupError
from dask_gpusetup.runtime.hand_over import CARETAKER_OF
from dask_gpusetup.scheduling.plugin import NAME, plugin_state
from dask_gpusetup.scheduling.plugin.demand import Demand
from dask_gpusetup.scheduling.plugin.device_graphs import check_names
from dask_gpusetup.scheduling.plugin.draining import (
    restart_shuffles,
    staying_for_actors,
)
from dask_gpusetup.scheduling.plugin.following import Following
from dask_gpusetup.scheduling.plugin.function_resources import (
    any_function_is_restricted,
    restrict_tasks,
)
from dask_gpusetup.scheduling.plugin.grouping import Grouping
from dask_gpusetup.scheduling.plugin.messages import KEEPER, GroupOffer, Survey
from dask_gpusetup.scheduling.plugin.reservation import Reservation, valid_shuffles
from dask_gpusetup.scheduling.plugin.retirement import Retirement
from dask_gpusetup.scheduling.plugin.spreading import spread
from dask_gpusetup.scheduling.plugin.starts import Starts
from dask_gpusetup.scheduling.plugin.unschedulable import UnschedulableWarner
from dask_gpusetup.version import __version__

_TICK_MS = 250


def add_plugin(user: str, dask_scheduler: Scheduler) -> str | None:
    """Add the plugin for ``user``. Return the reason if that cannot be done.

    The reason is text because a client could not unpickle this copy of `SetupError`.
    """
    if NAME not in dask_scheduler.plugins:
        if timer := dask_scheduler.periodic_callbacks.get(NAME):
            timer.callback()  # A plugin that was just unregistered cleans up first.
        try:
            _check_names(dask_scheduler)
            plugin = ResourcePlugin(dask_scheduler)
        except SetupError as error:
            return error.cause
        dask_scheduler.add_plugin(plugin, name=NAME)
    plugin_state(user, True, dask_scheduler)
    return None


def _check_names(scheduler: Scheduler) -> None:
    """Look up the undocumented names now, so that none is missed in mid-job."""
    for name in (
        *("unrunnable", "queued", "running", "idle", "idle_task_count", "client_comms"),
        *("send_all", "worker_send", "handle_worker_status_change", "get_comm_cost"),
        "bulk_schedule_unrunnable_after_adding_worker",
        "stimulus_queue_slots_maybe_opened",
    ):
        private(scheduler, name)
    if stealing := scheduler.extensions.get("stealing"):
        for name in ("in_flight", "in_flight_tasks", "move_task_request"):
            private(stealing, name)
    private(scheduler, "_track_retire_worker")
    if amm := scheduler.extensions.get("amm"):
        for name in ("_find_dropper", "_find_recipient"):
            private(amm, name)
    check_names(scheduler)


class ResourcePlugin(SchedulerPlugin):
    """Until a feature is used, this only looks at unrunnable tasks and new shuffles.

    Graphs are searched once a restricted function has been seen, transitions are
    counted while there are groups, and methods are patched while workers are reserved.
    """

    version = __version__

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._undo = ExitStack()
        if "shuffle" in scheduler.plugins:
            self._undo.enter_context(valid_shuffles(scheduler))
        self.demand = Demand(scheduler)
        self._warner = UnschedulableWarner(self.demand)
        self._reservation = Reservation(scheduler)
        self._grouping = Grouping(scheduler)
        self._retirement = Retirement(scheduler)
        self._starts = Starts(scheduler)
        self._patches_restarts = False
        #: The addresses of the workers that need it, and "" for any other user.
        self.users: set[str] = set()
        self._keepers: set[str] = set()
        self._for_groups = ExitStack()
        self._undo.callback(self._for_groups.close)
        self._following = Following(self.demand)
        self._undo.callback(self._following.remove)
        handlers: dict[str, Any] = {
            "gpusetup_ping": lambda: True,
            "gpusetup_fail": self._warner.fail_awaited,
            "gpusetup_survey": self.survey,
            "gpusetup_retire": self._retirement.retire,
            "gpusetup_cancel": self._retirement.cancel,
            "gpusetup_reserve": self.reserve,
        }
        for name, handler in handlers.items():
            scheduler.handlers[name] = handler
            self._undo.callback(scheduler.handlers.pop, name)
        timer = PeriodicCallback(self._tick, _TICK_MS)
        scheduler.periodic_callbacks[NAME] = timer
        self._undo.callback(scheduler.periodic_callbacks.pop, NAME)
        self._undo.callback(timer.stop)
        timer.start()

    def _tick(self) -> None:
        # `Scheduler.remove_plugin` calls no hook, so the timer has to notice it.
        if self.scheduler.plugins.get(NAME) is not self:
            self._remove()
            return
        self._following.refresh()
        self._warner.check()
        for worker in staying_for_actors(self.scheduler):
            restart_shuffles(self.scheduler, worker)
        if self.demand.supplies:
            self._retirement.drains.check()
            spread(self.scheduler)

    async def close(self) -> None:
        self._remove()

    def _remove(self) -> None:
        self._undo.close()
        if self.scheduler.status is Status.running:
            self._reservation.set(frozenset())

    def use(self, user: str = "", is_needed: bool = True) -> None:
        """Record who needs the plugin. It goes when the last of them says so."""
        (self.users.add if is_needed else self.users.discard)(user)
        if not self.users:
            self.scheduler.remove_plugin(NAME)
            self._remove()

    def survey(self, groups: Sequence[Mapping[str, Any]]) -> Survey:
        """Record each `GroupOffer`, and return the groups' tasks and workers."""
        if self.demand.set_offers([GroupOffer(**group) for group in groups]):
            self._warner.recheck_all()
        if not groups:
            self._for_groups.close()
        elif "transition" not in vars(self):
            self._serve_groups()
        tasks, workers = self.demand.survey(self._retirement.drains)
        return Survey(
            tasks, workers, self._starts.take(), list(self._retirement.awaited)
        )

    def _serve_groups(self) -> None:
        """Add the hooks and the patch that groups need."""
        undo = self._for_groups
        undo.callback(self._retirement.drains.call_off_all)
        hooks = {"transition": self._transition, "log_event": self._log_event}
        for name, hook in hooks.items():
            vars(self)[name] = hook
            undo.callback(vars(self).pop, name)
        self._patch_restarts()

    def _patch_restarts(self) -> None:
        if not self._patches_restarts:
            for owner in (self.scheduler, self.scheduler.handlers):
                patch = patched(owner, "restart_workers", self._restart_workers)
                self._undo.enter_context(patch)
            self._patches_restarts = True

    def _log_event(self, topic: str, msg: Any) -> None:
        self._starts.log_event(topic, msg)
        self._retirement.drains.on_status_change(topic)

    def _transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        self.demand.transition(key, finish)
        if start == "processing":
            self._starts.record(kwargs.get("worker"))

    async def _restart_workers(
        self, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        for address in self.scheduler.workers:
            self._starts.record(address)
        return await self._retirement.restart_workers(original, *args, **kwargs)

    def reserve(self, resources: Sequence[str]) -> str | None:
        """Reserve workers. Return the reason if this version of Dask prevents it."""
        try:
            self._set_reservation(frozenset(resources))
        except SetupError as error:
            return error.cause
        self.demand.reserved = frozenset(resources)
        self.demand.regroup()
        self._following.refresh()
        self._warner.recheck_all()
        return None

    def _set_reservation(self, asked: frozenset[str]) -> None:
        self._reservation.set(asked | {KEEPER} if self._keepers else asked)

    def update_graph(self, scheduler: Scheduler, **graph: Any) -> None:
        if any_function_is_restricted():
            restrict_tasks(scheduler, graph["tasks"])
            self._grouping.restrict(graph["tasks"])
        self._following.add_graph(graph["tasks"])

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        state = scheduler.workers[worker]
        self._starts.names[worker] = str(state.name)
        self._retirement.add_worker(state)
        if CARETAKER_OF in state.extra:
            self._patch_restarts()
        if KEEPER in state.resources:
            self._keepers.add(worker)
            self._set_reservation(self.demand.reserved)
        self._following.refresh()
        # A group's first worker may show that its GPU lacks a tag that a task needs.
        if any(supply.unknown_gpu for supply in self.demand.supplies):
            self._warner.recheck_all()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.users.discard(worker)
        self._reservation.forget(worker)
        if worker in self._keepers:
            self._keepers.remove(worker)
            self._set_reservation(self.demand.reserved)
        self._grouping.release()
        self._starts.names.pop(worker, None)
        if kwargs.get("stimulus_id") == "gpusetup-restart":  # from HealthCheck
            self._warner.expect_worker()
        # Tasks may have been waiting for this worker while it was paused or closing.
        self._warner.recheck_all()

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        # The Kubernetes operator scales down by asking which workers may go.
        prefixes = tuple(supply.offer.prefix for supply in self.demand.supplies)
        return [w for w in workers if not str(w.name).startswith(prefixes)]

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._warner.forget(client)

    def restart(self, scheduler: Scheduler) -> None:
        self.demand.recount()
