"""The GPUs that a cluster manager gave a job without ``CUDA_VISIBLE_DEVICES``."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware import visibility
from dask_gpusetup.hardware.device import Device, Host
from dask_gpusetup.hardware.visibility import Selection

# Each Grid Engine site names its GPU resource itself. These are the usual names.
_GRID_ENGINE = re.compile("SGE_HGR_(?i:n?gpus?|gpu_card|cuda)")
_NUMBERED = re.compile(r"(?i:gpu|cuda|(?:/dev/)?nvidia)?[_-]?([0-9]{1,9})")
# A resource that only counts GPUs puts an amount like 1.0 there, and no GPU's name.
_AMOUNT = re.compile(r"[0-9]+\.[0-9]+")
_PORTION, _RUNAI_GPUS = "GPU_PORTION", "RUNAI_NUM_OF_GPUS"
_HAMI_LIMIT = "CUDA_DEVICE_MEMORY_LIMIT"


class Grant(NamedTuple):
    #: Numbers in PCI order, or UUIDs.
    entries: tuple[str, ...]
    #: The variable that holds them. None in a Slurm job that was given no GPU.
    variable: str | None

    def why_hidden(self) -> str:
        if self.variable:
            return f"this job was given {' '.join(self.entries)!r} in {self.variable}"
        return (
            "this Slurm job was given no GPU (ask with --gpus; where Slurm gives whole "
            "nodes and knows no GPUs, name them with --devices)"
        )

    def select(self, host: Host) -> Selection:
        # Batch systems count over the whole node, even when a cgroup hides other GPUs.
        by_uuid = any(map(visibility.names_uuid, self.entries))
        if len(self.entries) >= len(host.cards) and not by_uuid:
            return Selection(host.devices, [])
        granted, problems = set(), []
        for entry in self.entries:
            if visibility.names_uuid(entry):
                found = visibility.select(entry, host, list).devices
            else:
                number = _NUMBERED.fullmatch(entry)
                found = [
                    d for d in host.devices if number and d.index == int(number[1])
                ]
            granted.update(found)
            if not found:
                problems.append(
                    f"{self.variable} holds {entry!r}, which names no GPU of this "
                    "host. Set CUDA_VISIBLE_DEVICES to the job's GPUs in its script"
                )
        return Selection([d for d in host.devices if d in granted], problems)


def find_grant(environ: Mapping[str, str]) -> Grant | None:
    """What this job was given, or None if no batch system has said."""
    if "SLURM_JOB_ID" in environ:
        for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
            if environ.get(name):
                return _read(name, environ[name])
        return Grant((), None)
    for name in sorted(filter(_GRID_ENGINE.fullmatch, environ)):
        if not _AMOUNT.fullmatch(environ[name]):
            return _read(name, environ[name])
    return None


def _read(variable: str, text: str) -> Grant:
    # A GPU that is shared among jobs is listed once for each share.
    return Grant(tuple(dict.fromkeys(text.replace(",", " ").split())), variable)


def stated_portion(environ: Mapping[str, str]) -> float:
    """The part of each of its GPUs that KAI Scheduler or Run:ai gave this Pod, or 1."""
    name = _PORTION if environ.get(_PORTION, "").strip() else _RUNAI_GPUS
    if not (text := environ.get(name, "").strip()):
        return 1.0
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if name == _RUNAI_GPUS and number >= 0 and number.is_integer():
        return 1.0  # a count of whole GPUs
    if not 0 < number <= 1:
        raise SetupError(
            f"{name}={text!r} is not a part of a GPU, so this Pod's memory is unknown",
            "Set it to a number above 0 and at most 1, like 0.25, or unset it",
        )
    return number


def portion_of(device: Device, environ: Mapping[str, str]) -> float:
    """The part of ``device.total_memory`` that is this Pod's.

    Where a library enforces the Pod's part, the device reports only that part.
    """
    portion = stated_portion(environ)
    if portion == 1 or _runai_enforces():
        return 1.0
    # KAI may set HAMi's limit on a node that lacks HAMi's library.
    limit = environ.get(f"{_HAMI_LIMIT}_0") or environ.get(_HAMI_LIMIT, "")
    if size := re.fullmatch(r"([0-9]{1,20})([kmg]?)", limit.strip().lower()):
        nbytes = int(size[1]) * 1024 ** ["", "k", "m", "g"].index(size[2])
        if device.total_memory <= nbytes:
            return 1.0
    return portion


def _runai_enforces() -> bool:
    """Whether Run:ai's library is loaded, which it need not be through LD_PRELOAD."""
    with suppress(OSError):
        return b"/runai/shared/memory/" in Path("/proc/self/maps").read_bytes()
    return False
