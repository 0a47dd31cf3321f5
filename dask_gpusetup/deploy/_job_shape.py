"""How many GPUs a job, Pod or machine asks for, and how many workers it runs."""

from __future__ import annotations

import dataclasses
import importlib
import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from dask_gpusetup import values
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.settings import travel
from dask_gpusetup.settings.setup import GPUSetup


@dataclass(frozen=True)
class JobShape:
    #: The set-up as the workers get it: without GPUs, one that takes none.
    setup: GPUSetup
    gpus: int
    #: One for each slot, or one CPU worker.
    workers: int

    @property
    def env(self) -> dict[str, str]:
        return {travel.SETTINGS_VARIABLE: travel.encode(self.setup)}


def size_job(
    setup: GPUSetup, gpus: int | None, requested: int | None = None
) -> JobShape:
    """Settle the number of GPUs. ``requested`` is what the user's own options ask for.

    Where neither says, it is the number of the set-up's ``devices``, or else one.
    """
    assignment = checked_setup(setup)._assignment
    devices = assignment.devices
    named = None if devices is None else len(values.entries(devices))
    if gpus is None:
        gpus = next(n for n in (requested, named, 1) if n is not None)
    gpus = count("gpus", gpus)
    if requested not in (None, gpus):
        raise ConfigError(
            f"gpus={gpus} contradicts the {requested} that your own options ask for. "
            "Drop one of the two."
        )
    if not gpus:
        if assignment.require_gpu:
            raise ConfigError(
                f"gpus=0 contradicts {assignment!r}. Drop one of the two."
            )
        # A job that asked for no GPU may still see those of its neighbours.
        return JobShape(setup | dataclasses.replace(assignment, devices=()), 0, 1)
    if named is not None and not 0 < named <= gpus:
        raise ConfigError(
            f"gpus={gpus} contradicts {assignment!r}, which names {named} GPUs. "
            "Drop `devices`, and the workers use whichever GPUs they are given."
        )
    return JobShape(setup, gpus, (named or gpus) * assignment.workers_per_gpu)


def checked_setup(setup: GPUSetup) -> GPUSetup:
    if not isinstance(setup, GPUSetup):
        raise ConfigError(
            f"The first argument is {setup!r}, not a GPUSetup. Write it like "
            "GPUSetup.from_profile() | RMMPool(0.5)."
        )
    return setup


def count(name: str, value: Any, least: int = 0) -> int:
    return values.checked(name, value, values.whole_number(least, 100_000))


def word(name: str, value: Any, example: str) -> str:
    """A value that is safe where a manager offers no way to quote one."""
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.+-]*", value, re.ASCII):
        raise ConfigError(
            f"{name}={value!r} is not one word of letters, digits and . _ + -. "
            f"Write it like {example!r}."
        )
    return value


def manager_module(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"This needs {module}, which cannot be imported ({error})",
            f"Install it with: pip install {package}",
        ) from None
