"""The scheduler plugin that holds the parts together, and answers our requests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distributed.diagnostics.plugin import SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from dask_gpusetup.scheduling.plugin import NAME
from dask_gpusetup.scheduling.plugin.demand import Demand, Supply
from dask_gpusetup.scheduling.plugin.placement import Placement
from dask_gpusetup.scheduling.plugin.retirement import retire
from dask_gpusetup.scheduling.plugin.spreading import spread
from dask_gpusetup.scheduling.plugin.unmet import Unmet, warn

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler, WorkerState

_CHECK_MS = 250


def watch(scheduler: Scheduler) -> None:
    """Add the plugin to a scheduler in this process, unless it has it."""
    if NAME not in scheduler.plugins:
        scheduler.add_plugin(ResourceWatch(scheduler), name=NAME)


class ResourceWatch(SchedulerPlugin):
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.demand = Demand(scheduler)
        self.unmet = Unmet(self.demand)
        self.placement = Placement(scheduler)
        scheduler.handlers.update(
            gpusetup_survey=self.survey,
            gpusetup_retire=self.retire,
            gpusetup_reserve=self.reserve,
            gpusetup_warn=self.warn,
        )
        check = PeriodicCallback(self._check, _CHECK_MS)
        scheduler.periodic_callbacks[NAME] = check
        check.start()

    def _check(self) -> None:
        self.unmet.check()
        if self.demand.supplies:
            spread(self.scheduler)

    def survey(self, groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Take note of what the groups can supply, and say what is wanted of them."""
        demand = self.demand
        known = {supply.prefix: supply for supply in demand.supplies}
        if list(known) != [group["prefix"] for group in groups]:
            demand.supplies = [known.get(g["prefix"]) or Supply(g) for g in groups]
            demand.refit()
            self.unmet.suspect_all()
        for supply, group in zip(demand.supplies, groups, strict=True):
            if group["obstacle"] and not supply.obstacle:
                self.unmet.suspect_all()
            supply.obstacle = group["obstacle"]
        return demand.survey()

    async def retire(
        self, jobs: Sequence[Sequence[str]], most: int, drain: bool
    ) -> list[str]:
        return await retire(self.scheduler, jobs, most, drain)

    def reserve(self, resources: Sequence[str]) -> None:
        self.demand.reserved = frozenset(resources)
        self.demand.refit()
        self.placement.reserve(self.demand.reserved)
        self.unmet.suspect_all()

    def warn(self, message: str) -> None:
        warn(self.scheduler, list(self.scheduler.client_comms), message)

    def update_graph(self, scheduler: Scheduler, **graph: Any) -> None:
        self.placement.apply_marks(graph["tasks"])

    def transition(
        self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any
    ) -> None:
        self.demand.note(key, finish)
        if finish == "no-worker" and start != finish:
            self.unmet.suspect(key)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        # A group's first worker may show that the group lacks what was hoped for.
        if any(supply.unknown_gpu for supply in self.demand.supplies):
            self.unmet.suspect_all()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.placement.forget(worker)
        # Tasks may have been waiting for it while it was paused or closing.
        self.unmet.suspect_all()

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        # The Kubernetes operator scales down by asking which workers may go.
        prefixes = tuple(supply.prefix for supply in self.demand.supplies)
        return [w for w in workers if not str(w.name).startswith(prefixes)]

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self.unmet.forget(client)

    def restart(self, scheduler: Scheduler) -> None:
        self.demand.recount()
