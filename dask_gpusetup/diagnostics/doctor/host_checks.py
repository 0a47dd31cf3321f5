"""Checks of this host's GPUs, which start no CUDA and take no claim."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import pynvml
from dask.system import CPU_COUNT

from dask_gpusetup.compat.monitor import monitor_would_fail
from dask_gpusetup.diagnostics.finding import (
    FEWER_THREADS,
    MOST_THREADS,
    Finding,
    from_error,
    some,
)
from dask_gpusetup.diagnostics.text import ranges
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda import nvml
from dask_gpusetup.hardware.cuda.links import read_topology
from dask_gpusetup.hardware.cuda.occupancy import read_occupancy
from dask_gpusetup.hardware.device import Device, Host
from dask_gpusetup.hardware.faults import find_faults
from dask_gpusetup.hardware.visibility import Selection
from dask_gpusetup.model.slot_request import candidates, whole_gpus, without_faulty
from dask_gpusetup.pieces.device_assignment import DeviceAssignment

_MPS_CONTROL = "nvidia-cuda-mps"
_NO_MONITOR = "DASK_DISTRIBUTED__DIAGNOSTICS__NVML=False"
_WHEN_FULL = {
    "share": "share a GPU",
    "cpu": "get no GPU",
    "wait": "wait for a slot",
    "error": "fail",
}


def named(devices: Sequence[Device]) -> str:
    if any(device.is_mig for device in devices):
        return ", ".join(map(str, devices))
    return f"GPU {ranges(device.index for device in devices)}"


def check_visible(host: Host, inherited: Selection) -> Iterator[Finding]:
    topic = "visible GPUs"
    visible, problems = inherited
    for problem in problems:
        fix = "List only what `dask gpusetup devices --all` shows, each once"
        yield Finding("fault", topic, problem, fix)
    if host.has_gaps:
        message = "a GPU is lost, or this process may not use it"
        fix = "See which with `nvidia-smi`. A lost GPU needs a reboot"
        yield Finding("warning", topic, message, fix)
    if visible:
        models = ", ".join(dict.fromkeys(device.name for device in visible))
        count = f"{len(visible)} of {len(host.devices)}"
        yield Finding("ok", topic, f"{count}: {named(visible)} ({models})")
    elif host.devices and not problems:
        message = f"no GPU is visible: {inventory.why_hidden(host)}"
        fix = "Unless CPU workers are meant, give this process or job a GPU"
        yield Finding("warning", topic, message, fix)


def check_gpu_monitor(visible: Sequence[Device]) -> Iterator[Finding]:
    if not monitor_would_fail():
        return
    text = os.environ.get(inventory.VISIBLE)
    state = "unset" if text is None else repr(text)
    uuids = ",".join(device.uuid for device in visible)
    yield Finding(
        "fault",
        "GPU monitor",
        f"with {inventory.VISIBLE} {state}, NVML refuses what Dask's GPU monitor asks, "
        "so a stock `dask scheduler` or `dask worker` will crash here",
        "Start both with --preload dask_gpusetup, or set "
        + (f"{inventory.VISIBLE}={uuids}" if uuids else _NO_MONITOR),
    )


def check_mig(host: Host) -> Iterator[Finding]:
    for card in host.cards:
        if not card.devices:
            yield Finding(
                "warning" if host.devices else "fault",
                "MIG",
                f"{card.uuid} is in MIG mode with no instance, so nothing runs on it",
                "Create instances (`nvidia-smi mig -cgi PROFILE -C`), or turn MIG off",
            )
        elif card.in_mig_mode:
            message = (
                f"GPU {card.devices[0].index} has {len(card.devices)} MIG instances. "
                "Each counts as a GPU, and its workers see no peers"
            )
            yield Finding("note", "MIG", message)


def check_faults(visible: Sequence[Device]) -> Iterator[Finding]:
    """Report faulty GPUs.

    NVML announces an Xid only as it happens. One that no worker recorded is found only
    if the driver asks for a reset.
    """
    topic = "GPU health"
    try:
        faults = find_faults(visible)
    except SetupError as error:
        yield from_error(topic, error)
        return
    except ConfigError as error:
        yield Finding("fault", topic, str(error), "Fix gpusetup.ignore-faults")
        return
    for fault in faults.values():
        yield Finding("fault", topic, fault.cause, fault.fix)
    if sound := [device for device in visible if device not in faults]:
        message = f"no Xid, ECC error or failed row remap counts against {named(sound)}"
        yield Finding("ok", topic, message)


def check_compute_mode(
    devices: Sequence[Device], assignment: DeviceAssignment, nworkers: int
) -> Iterator[Finding]:
    topic = "compute mode"
    modes = nvml.ask(lambda: [nvml.optional(_compute_mode, d) for d in devices]) or []

    def having(mode: int) -> list[Device]:
        return [d for d, found in zip(devices, modes, strict=False) if found == mode]

    if prohibited := having(pynvml.NVML_COMPUTEMODE_PROHIBITED):
        fix = "Set `nvidia-smi -c DEFAULT` as root, or leave it out with --devices"
        yield Finding("fault", topic, f"{named(prohibited)} admits no process", fix)
    if exclusive := having(pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS):
        wanted = nworkers * assignment.gpus_per_worker
        each = math.ceil(wanted / len(devices))
        if assignment.when_full != "share":
            each = min(each, assignment.workers_per_gpu)
        message = f"{named(exclusive)} admits one process"
        occupancy = read_occupancy(exclusive)
        taken = [device for device in exclusive if occupancy[device].processes]
        if taken and not _mps_is_running():
            pids = some([str(p.pid) for d in taken for p in occupancy[d].processes])
            yield Finding(
                "fault" if wanted > len(devices) - len(taken) else "warning",
                topic,
                f"{named(taken)} admits one process, and has one already (PID {pids})",
                "Stop that process, or leave the GPU out with --exclude-devices",
            )
        elif each == 1:
            yield Finding("ok", topic, f"{message}, and gets one worker")
        elif _mps_is_running():
            yield Finding("note", topic, f"{message}, and is shared through MPS")
        else:
            fix = "Run one worker per GPU, start MPS, or set `nvidia-smi -c DEFAULT`"
            yield Finding(
                "fault", topic, f"{message}, but would get {each} workers", fix
            )
    if len(having(pynvml.NVML_COMPUTEMODE_DEFAULT)) == len(devices):
        yield Finding("ok", topic, "workers can share a GPU")


def _compute_mode(device: Device) -> int:
    handle = pynvml.nvmlDeviceGetHandleByUUID(device.uuid)
    return int(pynvml.nvmlDeviceGetComputeMode(handle))


def _mps_is_running() -> bool:
    # A container sees the daemon's pipe, but not its process.
    pipes = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
    return os.path.exists(pipes / "control") or any(
        (process.info["name"] or "").startswith(_MPS_CONTROL)
        for process in psutil.process_iter(["name"])
    )


def check_cpus(devices: Sequence[Device]) -> Iterator[Finding]:
    allowed = os.sched_getaffinity(0)
    message = f"this process may use CPUs {ranges(allowed)}"
    if far := [d for d in devices if d.cpus and allowed.isdisjoint(d.cpus)]:
        nearest = ranges({cpu for device in far for cpu in device.cpus})
        yield Finding(
            "warning",
            "CPUs",
            f"{message}, and none of them is near {named(far)}, so copies are slower",
            f"Ask for CPUs among {nearest}; in Slurm, --gres-flags=enforce-binding",
        )
    elif unknown := [device for device in devices if not device.cpus]:
        message += f". The host does not say which are near {named(unknown)}"
        yield Finding("note", "CPUs", message)
    else:
        yield Finding("ok", "CPUs", f"{message}, with some near each GPU")


def check_claims(
    devices: Sequence[Device], assignment: DeviceAssignment, nworkers: int
) -> Iterator[Finding]:
    # Imported here, since it works only on Linux.
    from dask_gpusetup.hardware.claims import (
        claims_directory,
        read_loads,
        shares_by_device,
    )

    if (size := assignment.gpus_per_worker) > 1:
        # `devices` lacks the GPUs that are left over on an empty host. When others are
        # claimed, a worker with several GPUs may take those too.
        found = candidates(assignment, inventory.read_host()).devices
        devices = whole_gpus(assignment, without_faulty(found, lambda warning: None))
    directory = claims_directory()
    if obstacle := _why_unusable(directory):
        fix = "Set gpusetup.claims-directory to a local directory that all can write to"
        yield Finding("fault", "claims", f"{str(directory)!r} {obstacle}", fix)
        return
    try:
        shares = shares_by_device(devices, directory)
    except SetupError as error:
        yield from_error("claims", error)
        return
    held = "; ".join(
        f"{named([device])} is {sum(parts):.0%} claimed, by {len(parts)} worker(s)"
        for device, parts in shares.items()
        if parts
    )
    yield Finding("note" if held else "ok", "claims", held or f"none in {directory}")

    # Shares are rounded down, so an error of rounding can only add a little room.
    free = sum(
        max(0, math.floor((1 - sum(parts)) * assignment.workers_per_gpu + 1e-9))
        for parts in shares.values()
    )
    lever = "raise --workers-per-gpu for all"
    if size > 1:
        free = read_topology(devices).room(size, [d for d in devices if not shares[d]])
        lever = "lower --gpus-per-worker"
    if nworkers > free:
        when_full = assignment.when_full
        # A worker with several GPUs never shares them.
        if when_full == "share" and (
            size > 1 or all(load.is_in_set for load in read_loads(devices, 1).values())
        ):
            when_full = "error"
        yield Finding(
            "fault" if when_full == "error" else "warning",
            "claims",
            f"{free} slots are free, so {nworkers - free} of {nworkers} new workers "
            f"would {_WHEN_FULL[when_full]}",
            f"Start fewer (--nworkers), stop others, or {lever}",
        )


def _why_unusable(directory: Path) -> str | None:
    if os.path.islink(directory):
        return "is a link"
    nearest = next(p for p in (directory, *directory.parents) if os.path.lexists(p))
    if not nearest.is_dir():
        return f"cannot be used, since {str(nearest)!r} is not a directory"
    return None if os.access(nearest, os.W_OK | os.X_OK) else "cannot be written to"


def check_threads(nthreads: int | None, nworkers: int, gpus_each: int) -> Finding:
    threads = nthreads or max(CPU_COUNT // nworkers, 1)
    message = f"each worker would run {threads} task(s) at once"
    if not nthreads:
        message = f"without --nthreads, {message}"
    if threads > MOST_THREADS * gpus_each:
        return Finding("warning", "threads", message, FEWER_THREADS)
    return Finding("ok", "threads", message)
