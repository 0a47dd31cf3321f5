"""How many GPUs a job, Pod or machine asks for, and how many workers it runs."""

from __future__ import annotations

import dataclasses
import importlib
import re
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from dask.utils import parse_bytes

from dask_gpusetup import values
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings import variables


@dataclass(frozen=True)
class JobShape:
    #: The workers' set-up, changed to require a GPU, or else to use none.
    setup: GPUSetup
    gpus: int
    #: One for each slot, or one CPU worker.
    workers: int

    @property
    def gpus_per_worker(self) -> int:
        return self.setup._assignment.gpus_per_worker

    def check_whole_gpus(self, is_divided: bool, what: str) -> None:
        """Raise if a worker with several GPUs would get ``what``: parts of GPUs."""
        if is_divided and self.gpus_per_worker > 1:
            raise ConfigError(
                f"gpus_per_worker={self.gpus_per_worker} needs whole GPUs, not {what}. "
                "Ask for whole GPUs, or drop gpus_per_worker."
            )

    def checked_workers(self, workers: int) -> int:
        """The user's own number of workers, unless some could never have their GPUs."""
        each, when_full = self.gpus_per_worker, self.setup._assignment.when_full
        if each > 1 and workers > self.workers and when_full in ("share", "error"):
            raise ConfigError(
                f"{workers} workers with gpus_per_worker={each} need {workers * each} "
                f"GPUs, and get {self.workers * each}. Ask for more GPUs, or leave out "
                "the number of workers."
            )
        return workers

    def env(self, quoted: bool = False) -> dict[str, str]:
        """The set-up as variables. ``quoted`` if spaces and double quotes survive."""
        return variables.to_variables(self.setup, quoted)


def size_job(
    setup: GPUSetup,
    gpus: int | None,
    requested: int | None = None,
    must_see_gpu: bool = True,
) -> JobShape:
    """Decide the number of GPUs. ``requested`` is what the user's own options ask for.

    If neither is given, it is the number of the set-up's ``devices``, or else what
    one worker takes.
    """
    assignment = checked_setup(setup)._assignment
    devices, each = assignment.devices, assignment.gpus_per_worker
    named = None if devices is None else len(values.entries(devices))
    if gpus is None:
        gpus = next(n for n in (requested, named, each) if n is not None)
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
        none = dataclasses.replace(assignment, devices=(), gpus_per_worker=1)
        return JobShape(setup | none, 0, 1)
    if named is not None and not 0 < named <= gpus:
        raise ConfigError(
            f"gpus={gpus} contradicts {assignment!r}, which names {named} GPUs. "
            "Drop `devices`, and the workers use whichever GPUs they are given."
        )
    usable = set(values.entries(range(gpus) if devices is None else devices))
    usable -= set(values.entries(assignment.exclude or ()))
    if not usable or len(usable) % each:
        check_multiple(named or gpus, each, "The job")
    # At least one: `exclude` counts the host's GPUs, and the job's may be others.
    workers = max(len(usable) // each, 1) * assignment.workers_per_gpu
    return JobShape(requiring_gpu(setup) if must_see_gpu else setup, gpus, workers)


def check_multiple(gpus: int, gpus_per_worker: int, owner: str) -> None:
    """Refuse GPUs that workers cannot divide among them, since all are paid for."""
    if over := gpus % gpus_per_worker:
        raise ConfigError(
            f"{owner} has {gpus} GPU{'s' * (gpus > 1)}, which is not a multiple of "
            f"gpus_per_worker={gpus_per_worker}. Ask for "
            f"{gpus - over + gpus_per_worker}, or change gpus_per_worker."
        )


def requiring_gpu(setup: GPUSetup) -> GPUSetup:
    """A set-up whose workers fail without a GPU, unless it asks for none."""
    assignment = checked_setup(setup)._assignment
    if assignment.devices == ():
        return setup
    return setup | dataclasses.replace(assignment, require_gpu=True)


def gpu_worker_sizes(workers: int, memory: int | None = None) -> dict[str, Any]:
    """Options for each of ``workers`` that share ``memory`` bytes, or else a host.

    Each gets one thread, since tasks share the GPU's memory. ``memory_limit`` is set
    too, since Dask would give such a worker only one core's share of the host.
    """
    return {"nthreads": 1, "memory_limit": memory // workers if memory else 1 / workers}


def host_memory(label: str, size: str | int, may_be_zero: bool = False) -> int:
    """``size`` in bytes. ``label`` goes before it in the error."""
    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        found = parse_bytes(size)
        if 2**20 <= found <= 2**50 or (may_be_zero and not found):
            return found
    raise ConfigError(
        f"{label}{size!r} is not a size from 1 MiB to 1 PiB. Write one like '32GiB'."
    )


def mebibytes(size: int) -> int:
    return -(-size // 2**20)


def checked_setup(setup: GPUSetup) -> GPUSetup:
    if not isinstance(setup, GPUSetup):
        raise ConfigError(
            f"The first argument is {setup!r}, not a GPUSetup. Write it like "
            "GPUSetup.from_profile() | RMMPool(0.5)."
        )
    return setup


def count(name: str, value: Any, least: int = 0) -> int:
    return values.checked(name, value, values.whole_number(least, 100_000))


def word(name: str, value: Any, example: str, also: str = "") -> str:
    """Check that ``value`` needs no quoting, which some managers cannot do."""
    pattern = rf"\w[\w{also}.+-]*"
    if not isinstance(value, str) or not re.fullmatch(pattern, value, re.ASCII):
        marks = " ".join(f"{also}._+-")
        raise ConfigError(
            f"{name}={value!r} is not one word of letters, digits and {marks}. "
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
