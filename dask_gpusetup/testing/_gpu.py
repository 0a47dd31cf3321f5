"""The description of one simulated GPU."""

import math
import os
import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dask.utils import parse_bytes

# The numbers are those of both the driver API and NVML.
COMPUTE_MODES = {"default": 0, "prohibited": 2, "exclusive-process": 3}

# The limits of machine.h.
MAX_GPUS = 64
_MAX_INSTANCES = 7
_MAX_CPUS = 8192
_MAX_NAME_BYTES = 63
_PCIE_DEPTH = 5

_UUID_SHAPE = "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"


@dataclass(frozen=True)
class SimulatedGPU:
    """One GPU of a :class:`Simulator`.

    Parameters
    ----------
    memory
        Bytes, or text such as ``"2GiB"``. The host pays only for what is written.
    name
        The model name.
    uuid
        A full UUID, or a prefix such as ``"GPU-aa1"`` that is padded at random.
        By default it is random altogether.
    speed
        Higher comes first in CUDA's default order. Ties go by PCI order.
    cpus
        The CPU affinity that NVML reports. By default, every CPU.
    mig
        The memory of each MIG instance. Giving any turns MIG mode on.
    unified_memory
        As on GB10 and Jetson: the driver calls the GPU integrated, and NVML cannot
        report its memory.
    compute_mode
        ``"default"``, ``"exclusive-process"`` or ``"prohibited"``.
    nvlink
        Whether it has NVLinks to a switch. Without an ``island``, it is in island 0.
    instances_only
        As in a container that was given MIG instances and not their card: NVML answers
        ``NO_PERMISSION`` when asked for the card's own memory or processes.
    copy_rate
        The bytes that each of its two copy engines moves in a second, from or to pinned
        memory. Pageable memory goes at half of that. By default copies take no time.
    context_memory
        The memory that each CUDA context takes.
    display
        Whether it drives a display.
    island
        GPUs with the same number are joined by NVLink, and have peer access to each
        other alone. The links are direct, unless ``nvlink`` gives them a switch.
    pcie
        A number for each of its PCIe ancestors, as far down as you like: NUMA node,
        host bridge, upper switch, lower switch, board. By default it shares none.
    pin_rate
        The bytes of host memory that are page-locked in a second. Real hosts reach a
        tenth of the copy rate or less. By default pinning takes no time.

    Raises
    ------
    ValueError
        If an argument is invalid, or the MIG instances exceed `memory`.

    Examples
    --------
    >>> from dask_gpusetup.testing import SimulatedGPU, Simulator
    >>> with Simulator([SimulatedGPU("1GiB", mig=["256MiB", "512MiB"])]) as sim:
    ...     len(sim.mig_uuids(0))
    2
    """

    memory: int | str = "1GiB"
    name: str = "NVIDIA H100 80GB HBM3"
    uuid: str | None = None
    speed: float = 1
    cpus: Collection[int] | None = None
    mig: Sequence[int | str] = ()
    unified_memory: bool = False
    compute_mode: str = "default"
    nvlink: bool = False
    instances_only: bool = False
    copy_rate: int | str | None = None
    context_memory: int | str = 0
    display: bool = False
    island: int | None = None
    pcie: Sequence[int] = ()
    pin_rate: int | str | None = None

    def __post_init__(self) -> None:
        self._check_memory()
        self._check_connections()
        to_bytes("context_memory", self.context_memory, minimum=0)
        for name in ("copy_rate", "pin_rate"):
            if (rate := getattr(self, name)) is not None:
                to_bytes(name, rate)
        if not 0 < len(os.fsencode(self.name)) <= _MAX_NAME_BYTES:
            raise ValueError(
                f"name={self.name!r} must have 1 to {_MAX_NAME_BYTES} bytes."
            )
        if self.uuid is not None and not _starts_a_uuid(self.uuid):
            raise ValueError(
                f"uuid={self.uuid!r} is not the start of a GPU's UUID. Write it as "
                f"{_UUID_SHAPE} in lower-case hexadecimal, or cut short as 'GPU-aa1'."
            )
        if not isinstance(self.speed, int | float):
            raise ValueError(f"speed={self.speed!r} must be a number.")
        if self.cpus is not None and not all(
            isinstance(cpu, int) and 0 <= cpu < _MAX_CPUS for cpu in self.cpus
        ):
            raise ValueError(
                f"cpus={self.cpus!r} must hold numbers from 0 to {_MAX_CPUS - 1}."
            )
        if self.compute_mode not in COMPUTE_MODES:
            raise ValueError(
                f"compute_mode={self.compute_mode!r} is unknown. "
                f"Choose from {', '.join(COMPUTE_MODES)}."
            )
        if self.instances_only and not self.mig:
            raise ValueError(
                "instances_only=True is for a GPU in MIG mode. Give it instances, such "
                "as mig=['256MiB']."
            )

    def _check_connections(self) -> None:
        def is_number(value: object) -> bool:
            return type(value) is int and 0 <= value < 2**31

        if self.island is not None and not is_number(self.island):
            raise ValueError(f"island={self.island!r} must be a whole number from 0.")
        if not (
            isinstance(self.pcie, Sequence)
            and len(self.pcie) <= _PCIE_DEPTH
            and all(map(is_number, self.pcie))
        ):
            raise ValueError(
                f"pcie={self.pcie!r} must list up to {_PCIE_DEPTH} whole numbers from "
                "0, such as (0, 1) for the second host bridge of the first NUMA node."
            )

    def _check_memory(self) -> None:
        total = to_bytes("memory", self.memory)
        if isinstance(self.mig, str | int) or len(self.mig) > _MAX_INSTANCES:
            raise ValueError(
                f"mig={self.mig!r} must list the memory of up to {_MAX_INSTANCES} "
                "instances, such as ['256MiB', '512MiB']."
            )
        if sum(to_bytes("mig", size) for size in self.mig) > total:
            raise ValueError(
                f"mig={self.mig!r} adds up to more than memory={self.memory!r}. "
                "Give the GPU more memory, or the instances less."
            )


def to_bytes(argument: str, size: int | str, minimum: int = 1) -> int:
    try:
        # parse_bytes takes text without a number for 1.
        count = parse_bytes(size) if re.search(r"\d", str(size)) else -1
    except (ValueError, TypeError, AttributeError, OverflowError):
        count = -1
    if not minimum <= count < 2**63:
        raise ValueError(
            f"{argument}={size!r} is not a size of {minimum} or more bytes. "
            "Give bytes, or text such as '2GiB'."
        )
    return count


def complete_uuid(prefix: str) -> str:
    """Pad the start of a GPU's or a MIG instance's UUID with random digits."""
    rest = _UUID_SHAPE[len(prefix) :]
    return prefix + re.sub("x", lambda _: secrets.choice("0123456789abcdef"), rest)


def instance_name(gpu: SimulatedGPU, memory: int) -> str:
    """Name a MIG instance by its sevenths of the card and its memory, as NVML does."""
    slices = max(1, math.ceil(7 * memory / to_bytes("memory", gpu.memory) - 0.5))
    return f"{gpu.name} MIG {slices}g.{math.ceil(memory / 2**30)}gb"


def _starts_a_uuid(prefix: str) -> bool:
    pattern = _UUID_SHAPE.replace("x", "[0-9a-f]")
    return re.fullmatch(pattern, complete_uuid(prefix)) is not None
