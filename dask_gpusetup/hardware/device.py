"""Plain descriptions of GPUs."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Device:
    """A whole GPU or a MIG instance, as an immutable value.

    Parameters
    ----------
    index
        The GPU's place in PCI order, as ``nvidia-smi`` counts, which need not be its
        CUDA ordinal. A MIG instance has that of its GPU.
    uuid
        ``GPU-...``, or ``MIG-...`` for a MIG instance.
    name
        The model.
    total_memory
        In bytes.
    cpus
        The CPUs nearest to it; empty where the host does not say.
    unified_memory
        Whether its memory is the host's own, as on Jetson and GB10.

    Examples
    --------
    >>> from dask_gpusetup import Device
    >>> print(Device(2, "GPU-6f2b", "NVIDIA H100", total_memory=80 * 2**30))
    GPU 2 (GPU-6f2b)
    """

    index: int
    uuid: str
    name: str
    total_memory: int
    cpus: tuple[int, ...] = field(default=(), repr=False)
    unified_memory: bool = False

    @property
    def is_mig(self) -> bool:
        """Whether it is a MIG instance."""
        return self.uuid.startswith("MIG-")

    def __str__(self) -> str:
        if self.is_mig:
            return f"{self.uuid} on GPU {self.index}"
        return f"GPU {self.index} ({self.uuid})"


@dataclass(frozen=True)
class Card:
    """A physical GPU, which is what an index in ``CUDA_VISIBLE_DEVICES`` counts."""

    uuid: str
    name: str
    #: The card itself or, in MIG mode, its instances, of which there may be none.
    devices: tuple[Device, ...]
    #: ``MIG-GPU-<uuid>/<gi>/<ci>``, the older spelling, to the instance's UUID.
    legacy_mig_names: dict[str, str] = field(default_factory=dict)

    @property
    def in_mig_mode(self) -> bool:
        return [device.uuid for device in self.devices] != [self.uuid]


@dataclass(frozen=True)
class Host:
    """The cards that this process can reach, in PCI order."""

    cards: tuple[Card, ...] = ()
    #: Some GPU is lost or forbidden, so NVML and CUDA may count differently.
    has_gaps: bool = False

    @property
    def devices(self) -> list[Device]:
        return [device for card in self.cards for device in card.devices]


def bare_uuid(uuid: str) -> str:
    """A UUID without ``GPU-`` or ``MIG-``, which is how the driver knows it."""
    return uuid.removeprefix("GPU-").removeprefix("MIG-")
