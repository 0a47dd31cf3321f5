"""Advertise the worker's GPU as Dask resources."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dask_gpusetup.model.plan import Plan
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.values import FrozenMapping

_NOT_THE_MODEL = re.compile(
    r"NVIDIA|TESLA|GEFORCE|QUADRO|GRID"  # vendor and brand
    r"|SXM\d*|PCIE|NVL\d*|FHHL|DGXS|LAPTOP|GPU|GENERATION"  # form factor
    r"|\d+GB?|HBM\d*E?"  # memory
)


@dataclass(frozen=True, repr=False)
class ResourceTags(Piece):
    """Advertise ``GPU``, ``GPU-MEMORY`` and ``GPU-<MODEL>``.

    ``GPU`` is how many GPUs the worker has, and 1 on a divided GPU too. ``GPU-MEMORY``
    is the worker's bytes on all of them. ``GPU-<MODEL>`` counts those of one model,
    named without vendor, form factor and memory.

    Parameters
    ----------
    extra
        Further resources, by name. A worker without a GPU gets these too.

    Raises
    ------
    ConfigError
        If `extra` does not map names to numbers of 0 or more.

    Notes
    -----
    - A resource that the worker was started with (``--resources``) keeps that amount.
    - The piece runs last, so tasks find a worker only once its set-up has worked.
    - To change a running worker's resources, the scheduler must allow its
      ``run_function`` handler. Tasks that wait for them are then woken.
    - Dask drops resource annotations from arrays and dataframes: use `restrict`.

    Examples
    --------
    >>> from dask_gpusetup import Device, ResourceTags, Slot
    >>> slot = Slot(Device(0, "GPU-0", "NVIDIA H100 80GB HBM3", 80 * 10**9))
    >>> ResourceTags({"LICENCE": 1}).plan(slot).resources
    {'GPU': 1, 'GPU-MEMORY': 80000000000, 'GPU-H100': 1, 'LICENCE': 1}
    """

    extra: Mapping[str, float] | None = None

    # Last, so that tasks find the worker only when all else has worked.
    stage = Stage.TAGS
    needs_gpu = False

    def __post_init__(self) -> None:
        self.normalise(extra=_resources)

    @property
    def _needs_scheduler_plugin(self) -> bool:
        return True  # to warn of a resource that no worker has

    def plan(self, slot: Slot) -> Plan:
        tags: dict[str, float] = {}
        if slot.device:
            count = len(slot.devices)
            tags = {"GPU": count, "GPU-MEMORY": count * slot.memory}
            models = Counter(_model(device.name) for device in slot.devices)
            tags |= {f"GPU-{model}": n for model, n in models.items() if model}
        return Plan(resources={**tags, **(self.extra or {})})


def _model(name: str) -> str:
    card = re.sub(r" MIG .*|\(.*\)", "", name.upper())
    words = re.findall(r"[A-Z0-9]+", card)
    return "-".join(word for word in words if not _NOT_THE_MODEL.fullmatch(word))


def _resources(value: Any) -> FrozenMapping[float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ValueError("is not a mapping. Write one like {'FAST': 1}.")
    quantities = {}
    for name, given in value.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"has the name {name!r}. Give names as text, in quotes.")
        try:
            quantity = math.nan if isinstance(given, bool) else float(given)
        except (TypeError, ValueError, OverflowError):
            quantity = math.nan
        if not 0 <= quantity < math.inf:
            raise ValueError(f"gives {given!r} of {name!r}. Give a number, 0 or more.")
        quantities[name] = given if type(given) is int else quantity
    return FrozenMapping(quantities) if quantities else None
