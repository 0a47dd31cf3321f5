"""The devices that this host has, and those that this process may use."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping, Sequence

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware import visibility
from dask_gpusetup.hardware.cuda import driver, nvml
from dask_gpusetup.hardware.cuda.probe import probe
from dask_gpusetup.hardware.device import Card, Device, Host, bare_uuid
from dask_gpusetup.hardware.grants import find_grant
from dask_gpusetup.hardware.visibility import Selection

VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
PCI_ORDER = "PCI_BUS_ID"


def list_devices() -> list[Device]:
    """List every GPU of this host, whatever ``CUDA_VISIBLE_DEVICES`` says.

    This does not start CUDA.

    Returns
    -------
    list of Device
        In PCI order, with a GPU in MIG mode as its instances. Empty without a driver.

    Raises
    ------
    SetupError
        If the driver is broken, or does not answer.

    Examples
    --------
    >>> from dask_gpusetup import list_devices
    >>> [device.index for device in list_devices()]
    [0, 1, 2, 3]
    """
    return read_host().devices


def visible_devices() -> list[Device]:
    """List the devices that CUDA would use in this environment, without starting it.

    This warns of entries in ``CUDA_VISIBLE_DEVICES`` that CUDA would drop. Without that
    variable, a job of Slurm or Grid Engine has the GPUs that it was given.

    Returns
    -------
    list of Device
        In CUDA's order.

    Raises
    ------
    SetupError
        If the driver is broken, or does not answer.

    Examples
    --------
    >>> from dask_gpusetup import visible_devices
    >>> len(visible_devices())
    4
    """
    devices, problems = inherited(read_host())
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return devices


def current_device() -> Device | None:
    """Return the device that the caller computes on, without starting CUDA.

    Returns
    -------
    Device or None
        What the driver says, or until CUDA has started, the device that it will start
        on. On a worker with several GPUs, the one that the calling task was given.
        ``None`` without a GPU.

    Raises
    ------
    SetupError
        If the driver is broken, or does not answer.

    Examples
    --------
    >>> from dask_gpusetup import current_device
    >>> current_device().index
    0
    >>> client.run(current_device)  # doctest: +SKIP
    """
    if started := driver.started_on():
        return _device_with_uuid(started[_thread_position()])
    return next(iter(inherited(read_host()).devices), None)


def _thread_position() -> int:
    """Which of the process's own GPUs is current in this thread; else the first."""
    if len(own := driver.own_ordinals()) > 1:
        status, device = driver.api().cuCtxGetDevice()
        if not status and int(device) in own:
            return own.index(int(device))
    return 0


@functools.cache
def _device_with_uuid(uuid: str) -> Device | None:
    return next((d for d in list_devices() if bare_uuid(d.uuid) == uuid), None)


def read_host() -> Host:
    host = nvml.read_host()
    if host is None:
        return Host(tuple(Card(d.uuid, d.name, (d,)) for d in probe(PCI_ORDER)))
    cards = (
        dataclasses.replace(card, devices=tuple(map(_completed, card.devices)))
        for card in host.cards
    )
    return dataclasses.replace(host, cards=tuple(cards))


def _completed(device: Device) -> Device:
    """Fill in from the driver what NVML did not know."""
    if device.name and device.total_memory:
        return device
    for seen in probe(PCI_ORDER, device.uuid if device.is_mig else None):
        if bare_uuid(seen.uuid) == bare_uuid(device.uuid):
            return dataclasses.replace(
                device,
                name=device.name or seen.name,
                total_memory=device.total_memory or seen.total_memory,
                unified_memory=seen.unified_memory,
            )
    raise SetupError(
        f"neither NVML nor the CUDA driver describes {device}", nvml.REPAIR_DRIVER
    )


def select(text: str, host: Host, environ: Mapping[str, str] = os.environ) -> Selection:
    """What ``text`` would mean as ``CUDA_VISIBLE_DEVICES`` in this environment."""
    return visibility.select(text, host, lambda: cuda_order(host, environ))


def inherited(host: Host, environ: Mapping[str, str] = os.environ) -> Selection:
    """The devices that this process's environment allows it."""
    text = environ.get(VISIBLE)
    if text is None:
        if grant := find_grant(environ):
            return grant.select(host)
        cards = cuda_order(host, environ)
        return Selection([device for card in cards for device in card.devices], [])
    # The usual ways to hide every GPU on purpose.
    if not host.cards or text.strip() in ("-1", "NoDevFiles"):
        return Selection([], [])
    devices, problems = select(text, host, environ)
    return Selection(devices, [f"{VISIBLE}={text!r}: {p}" for p in problems])


def why_hidden(host: Host, environ: Mapping[str, str] = os.environ) -> str:
    """Why a device, or every device, is not among the `inherited` ones."""
    if not host.devices:
        return "this host has no NVIDIA driver or no GPU"
    if VISIBLE not in environ and (grant := find_grant(environ)):
        return grant.why_hidden()
    return f"{VISIBLE} is {environ.get(VISIBLE)!r}"


def may_name_any(environ: Mapping[str, str] = os.environ) -> bool:
    """Whether this is a Slurm job that says nothing of GPUs.

    It may have asked for none, or have a whole node at a site where Slurm knows of no
    GPUs. Only the user can tell, by naming some.
    """
    grant = find_grant(environ)
    return VISIBLE not in environ and grant is not None and grant.variable is None


def cuda_order(host: Host, environ: Mapping[str, str] = os.environ) -> list[Card]:
    """The cards in the order of CUDA's indices: by default, the fastest first."""
    order = PCI_ORDER if environ.get(ORDER) == PCI_ORDER else "FASTEST_FIRST"
    names = {card.name for card in host.cards}
    one_model = len(names) <= 1 and "" not in names
    if not host.has_gaps and (order == PCI_ORDER or one_model):
        return list(host.cards)
    ranks = {bare_uuid(seen.uuid): seen.index for seen in probe(order)}

    def rank(card: Card) -> int:
        # Older drivers leave out all MIG instances but one.
        uuids = [card.uuid, *(device.uuid for device in card.devices)]
        return min(ranks.get(bare_uuid(uuid), len(ranks)) for uuid in uuids)

    return sorted(host.cards, key=rank)


def needs_uuids(host: Host, environ: Mapping[str, str] = os.environ) -> bool:
    """Whether indices in PCI order would be a poor way to name devices here."""
    return (
        host.has_gaps
        or any(card.in_mig_mode for card in host.cards)
        or visibility.names_uuid(environ.get(VISIBLE, ""))
    )


def visibility_variables(devices: Sequence[Device], by_uuid: bool) -> dict[str, str]:
    """The variables that make CUDA see these devices alone, in this order."""
    env = {VISIBLE: ",".join(d.uuid if by_uuid else str(d.index) for d in devices)}
    if devices and not by_uuid:
        env[ORDER] = PCI_ORDER
    return env
