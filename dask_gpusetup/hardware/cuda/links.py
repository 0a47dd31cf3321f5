"""The NVLinks and PCIe paths between GPUs, as far as NVML says. CUDA is not started."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pynvml

from dask_gpusetup.hardware.cuda.nvml import ask, optional
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.topology import Topology

_Address = tuple[int, int, int]


class _Ends(NamedTuple):
    """Where a GPU's active NVLinks lead."""

    handle: Any
    address: _Address | None
    #: How many end at each PCI address, and at ``None`` if NVML does not say.
    remotes: Counter[_Address | None]
    to_switches: int


def read_topology(devices: Sequence[Device]) -> Topology:
    """Ask about each pair. This waits for NVML, so keep it off an event loop."""
    return ask(lambda: _read(devices)) or Topology(devices)


def _read(devices: Sequence[Device]) -> Topology:
    ends = {
        device.uuid: _read_ends(handle)
        for device in devices
        if not device.is_mig
        and (handle := optional(pynvml.nvmlDeviceGetHandleByUUID, device.uuid))
    }
    nvlinks, nearness = {}, {}
    for uuids in itertools.combinations(ends, 2):
        one, other = map(ends.__getitem__, uuids)
        nvlinks[frozenset(uuids)] = _links_between(one, other)
        level = optional(
            pynvml.nvmlDeviceGetTopologyCommonAncestor, one.handle, other.handle
        )
        if level is not None:
            # NVML counts in tens, from 0 on one board to 50 across CPU sockets.
            nearness[frozenset(uuids)] = 6 - level // 10
    return Topology(devices, nvlinks, nearness)


def _read_ends(handle: Any) -> _Ends:
    remotes: Counter[_Address | None] = Counter()
    to_switches = 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            remote = optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
            remotes[_address(remote)] += 1
            kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            to_switches += kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
    address = _address(optional(pynvml.nvmlDeviceGetPciInfo, handle))
    return _Ends(handle, address, remotes, to_switches)


def _address(pci: Any) -> _Address | None:
    return None if pci is None else (pci.domain, pci.bus, pci.device)


def _links_between(one: _Ends, other: _Ends) -> int:
    if other.address and (direct := one.remotes[other.address]):
        return direct
    # Links to a switch do not say which GPUs are behind it, but the peer status does.
    switched = min(one.to_switches, other.to_switches)
    status = optional(
        pynvml.nvmlDeviceGetP2PStatus,
        one.handle,
        other.handle,
        pynvml.NVML_P2P_CAPS_INDEX_NVLINK,
    )
    if status in (None, pynvml.NVML_P2P_STATUS_UNKNOWN):
        return switched
    return max(switched, 1) if status == pynvml.NVML_P2P_STATUS_OK else 0
