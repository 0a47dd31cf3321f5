"""Which of a host's GPUs are faulty, and must be left alone.

NVML remembers ECC errors, failed row remaps and the need for a reset. It announces an
Xid only once, so a worker that hears one leaves a record for later workers: an empty
file in the claims directory, whose name says everything. A record counts until the
host reboots or the file is deleted. If the driver asked for a reset at the time, it
also stops counting after that reset.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import dask

from dask_gpusetup.errors import ConfigError, SetupError, logger
from dask_gpusetup.hardware.cuda import health, nvml
from dask_gpusetup.hardware.device import Device

_KINDS = ("ecc", "row-remap", "reset")
_RESET = "Reset the GPU with `nvidia-smi --gpu-reset -i {}`, or reboot"


class Fault(NamedTuple):
    #: One of `_KINDS`, or an Xid's number: what ``gpusetup.ignore-faults`` lists.
    #: `GPUWatch` uses broader kinds, such as "dead-context", which reports show.
    kind: str
    #: A sentence without its full stop, which names the device.
    cause: str
    fix: str

    def error(self) -> SetupError:
        return SetupError(self.cause, self.fix)


def find_faults(devices: Iterable[Device]) -> dict[Device, Fault]:
    """Return the gravest fault of each device that has one.

    This waits for NVML, so keep it off an event loop.
    """
    found = nvml.ask(lambda: {device: fault_of(device) for device in devices}) or {}
    return {device: fault for device, fault in found.items() if fault}


def fault_of(device: Device) -> Fault | None:
    """Like `find_faults` for one device, in a thread that has NVML initialised."""
    state = health.read_state(device)
    reset = _RESET.format(device.index)
    found = []
    if state.remap_failed:
        what = "has failed to remap a bad row of its memory"
        found.append(_fault(device, "row-remap", what, "Have the card replaced"))
    # An error that was contained calls for no reset, and a recent driver says so.
    if state.ecc_errors and state.needs_reset is not False:
        what = f"has had uncorrectable ECC errors ({state.ecc_errors} since its reset)"
        found.append(_fault(device, "ecc", what, reset))
    for path, xid, ends_with_reset in _records(device):
        if xid not in health.GRAVE_XIDS:
            continue
        if not ends_with_reset:
            fix = f"Look it up in `dmesg`. After the repair, reboot or delete {path}"
            found.append(xid_fault(device, xid, fix))
        elif state.needs_reset is not False:
            found.append(xid_fault(device, xid, reset))
    if state.needs_reset and not state.ecc_errors:
        found.append(_fault(device, "reset", "needs a reset, says its driver", reset))
    return next((fault for fault in found if not is_ignored(fault.kind)), None)


def xid_fault(device: Device, xid: int, fix: str) -> Fault:
    return _fault(device, str(xid), f"has reported the hardware error Xid {xid}", fix)


def _fault(device: Device, kind: str, what: str, fix: str) -> Fault:
    otherwise = f"To use it as it is, add {kind} to gpusetup.ignore-faults"
    return Fault(kind, f"{device} {what}", f"{fix}. {otherwise}")


def record_xid(device: Device, xid: health.Xid) -> None:
    """Keep later workers off the device, or off its card. NVML must be initialised."""
    # Not at the top: these are for Linux, and a client may be elsewhere.
    from dask_gpusetup.hardware.claims import claims_directory
    from dask_gpusetup.hardware.lock_file import LockFile

    uuid = health.card_uuid(device) if xid.is_of_card else device.uuid
    until = "reset" if health.read_state(device).needs_reset else "reboot"
    name = f"{_prefix(uuid)}{xid.number}-until-{until}"
    try:
        LockFile(claims_directory(), name).close()
    except OSError as error:
        logger.error("Later workers will not know of Xid %d: %s", xid.number, error)


def _records(device: Device) -> list[tuple[Path, int, bool]]:
    """List each record's file and Xid, and whether a reset ends it."""
    from dask_gpusetup.hardware.claims import claims_directory

    directory = claims_directory()
    uuids = {device.uuid, health.card_uuid(device)}
    prefixes = "|".join(re.escape(_prefix(uuid)) for uuid in uuids)
    pattern = re.compile(f"(?:{prefixes})([0-9]+)-until-(reset|reboot)")
    try:
        matches = filter(None, map(pattern.fullmatch, sorted(os.listdir(directory))))
    except OSError:
        return []
    return [(directory / m[0], int(m[1]), m[2] == "reset") for m in matches]


def _prefix(uuid: str) -> str:
    boot = ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return f"{uuid.replace('/', '-')}.boot-{boot}.xid-"


def is_ignored(kind: str) -> bool:
    # Read the variable too: a worker inherits its nanny's config, which can hide it.
    variable = os.environ.get("DASK_GPUSETUP__IGNORE_FAULTS")
    return kind in parse_ignored(dask.config.get("gpusetup.ignore-faults", variable))


def parse_ignored(value: object) -> set[str]:
    """Read ``gpusetup.ignore-faults``, which a variable gives as text or a number."""
    words = set() if value is None else set(re.findall(r"[^\s,'\"\[\]()]+", str(value)))
    if unknown := [w for w in words if w not in _KINDS and not w.isdecimal()]:
        raise ConfigError(
            f"ignore-faults has {min(unknown)!r}, which is no kind of fault. "
            f"List Xid numbers, or any of {', '.join(_KINDS)}."
        )
    return words
