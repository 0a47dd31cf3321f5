"""`WorkerGroup`, the description of one kind of worker, and checks of its arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.hardware.inventory import VISIBLE
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import list_slots
from dask_gpusetup.pieces.resource_tags import ResourceTags
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.values import FrozenMapping, checked, whole_number

#: Holds the group's name in each of its workers' processes.
GROUP_VARIABLE = "GPUSETUP_GROUP"


@dataclass(frozen=True)
class WorkerGroup:
    """One kind of worker, to be scaled apart from the cluster's others.

    Pass it to ``local_cluster(groups=...)`` or to ``worker_groups(cluster).add``.

    Parameters
    ----------
    name
        Letters, digits, ``-`` and ``_``. It is in the workers' names, and in their
        variable ``GPUSETUP_GROUP``.
    setup
        The workers' `GPUSetup`. By default the ``cpu`` profile.
    count
        How many workers start when the group is added to a cluster.
    resources
        Dask resources of each worker, besides the tags of its GPU. They are labels,
        and reserve nothing: ask for the memory itself in `options`.
    options
        These override the cluster's own options for a worker: keywords of ``Nanny``,
        of `deploy.jobqueue.options`, or of `deploy.kubernetes.worker_group`.

    Raises
    ------
    ConfigError
        If an argument is invalid, or `options` holds ``name`` or ``resources``.

    Notes
    -----
    On one host, groups that adapt on the same GPUs take turns with them. Give each a
    resource of its own for tasks to ask for.

    - An unneeded worker gives way at once. A busy one has its turn, and finishes the
      tasks that it has begun. One that ``minimum``, `count` or ``scale`` keeps stays.
    - Results move to other workers, or to a temporary CPU worker named ``keeper-...``.
      Those that cannot be pickled are lost.
    - A task that waits for another group's task keeps its GPU. Clients are warned. The
      other group then shares the GPU or, if it may not, the awaited tasks fail.
    - With ``when_full="share"``, a group shares a GPU if no turn can bring it one, and
      at once if its size is fixed. ``"wait"`` rules out both.

    Workers without a ``memory_limit`` share the host memory that others leave, and keep
    their limit while they run. So add and scale all groups before work arrives, or give
    ``options={"memory_limit": ...}``.

    On a batch system or Kubernetes no worker is made to give way. Keep a CPU worker
    there, so that idle GPU workers can leave their results.

    Examples
    --------
    >>> from dask_gpusetup import GPUSetup, WorkerGroup
    >>> gpu = WorkerGroup("gpu", GPUSetup.from_profile("default"), count=2)
    >>> big = WorkerGroup("big", resources={"MEMORY": 70e9})
    >>> gpu.count, big.count
    (2, 0)
    """

    name: str
    setup: GPUSetup | None = None
    count: int = 0
    resources: Mapping[str, float] | None = None
    options: Mapping[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(
            r"[A-Za-z0-9][A-Za-z0-9_-]*", self.name
        ):
            raise ConfigError(
                f"A group cannot be called {self.name!r}. Use letters, digits, "
                "'-' and '_', like 'gpu' or 'big-memory'."
            )
        if not isinstance(self.setup, GPUSetup | None):
            raise ConfigError(
                f"setup={self.setup!r} is not a GPUSetup. Write it like "
                "GPUSetup.from_profile('default') | RMMPool(0.5)."
            )
        if not isinstance(self.options, Mapping | None):
            raise ConfigError(
                f"options={self.options!r} is not a mapping. "
                "Write it like {'queue': 'gpu'}."
            )
        for name in sorted({"name", "resources"}.intersection(self.options or ())):
            raise ConfigError(
                f"options holds {name!r}, which is the group's own argument. "
                f"Write WorkerGroup({name}=...)."
            )
        vars(self).update(
            count=checked_count("count", self.count),
            resources=checked_resources(self.resources) or None,
            options=FrozenMapping(self.options) if self.options else None,
        )

    def _expected_workers(self, env: Mapping[str, Any] | None) -> int:
        """Return how many shares of host memory to set aside, before any scaling."""
        workers = max(self.count, len(host_slots(self, env)), 1)
        return workers * whole_setup(self)._assignment.gpus_per_worker


def checked_groups(groups: Any) -> list[WorkerGroup]:
    found = list(groups) if isinstance(groups, Iterable) else [groups]
    if not all(isinstance(group, WorkerGroup) for group in found):
        raise ConfigError(f"groups={groups!r} is not a list of WorkerGroup. Give one.")
    return found


def checked_count(name: str, value: Any, least: int = 0) -> int:
    return checked(name, value, whole_number(least, 100_000))


def checked_resources(resources: Any) -> Mapping[str, float]:
    try:
        return ResourceTags(resources).extra or {}
    except ConfigError as error:
        reason = str(error).removeprefix("ResourceTags: extra")
        raise ConfigError(f"resources{reason}") from None


def whole_setup(group: WorkerGroup) -> GPUSetup:
    """The group's set-up, with its resources among the tags."""
    setup = GPUSetup.from_profile("cpu") if group.setup is None else group.setup
    if not group.resources:
        return setup
    tags = setup.get(ResourceTags) or ResourceTags()
    return setup | ResourceTags({**(tags.extra or {}), **group.resources})


def takes_gpu(setup: GPUSetup) -> bool:
    return bool(list(setup)) and setup._assignment.devices != ()


def host_slots(group: WorkerGroup, env: Mapping[str, Any] | None) -> list[Slot]:
    """Return the group's slots on this host, where a cluster's workers get ``env``."""
    setup = whole_setup(group)
    env = {**(env or {}), **((group.options or {}).get("env") or {})}
    visible = {name: str(value) for name, value in env.items() if name == VISIBLE}
    # Ignore a fault of this host here: the workers report it when they start.
    with suppress(SetupError):
        if takes_gpu(setup):
            environ = {**os.environ, **visible}
            slots = list_slots(setup._assignment, environ, lambda warning: None)
            return [slot for slot in slots if slot.device]
    return []
