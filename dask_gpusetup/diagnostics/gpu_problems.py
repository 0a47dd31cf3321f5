"""Who takes the memory of a GPU that workers are on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dask.utils import format_bytes

from dask_gpusetup.diagnostics import usage
from dask_gpusetup.diagnostics.finding import Finding, some
from dask_gpusetup.diagnostics.workers import Facts, by_gpu, gpu_label, names_of, use_of

# Warn above this multiple of a worker's share. A pool may fill the share, and the CUDA
# context and its kernels come on top.
_WELL_OVER = 1.25


def gpu_problems(workers: list[Facts], gpus: list[Facts]) -> Iterator[Finding]:
    users = by_gpu(workers)
    # A worker that does not answer gives no PID, and would look like another program.
    pids_are_known = not any(w["error"] and not w["gpu"] for w in workers)
    claimants = defaultdict(list)
    pids: dict[str, set[int]] = defaultdict(set)
    for worker in workers:
        for uuid, claims in _claimed_gpus(worker):
            claimants[uuid].append(claims)
        pids[worker["host"]] |= _family([worker])
    for gpu in gpus:
        here = users.get(gpu["uuid"], [])
        if not here or any(worker["error"] for worker in here):
            continue
        place = f"GPU {gpu_label(gpu)} on {gpu['host']}"
        yield from _over_share(gpu, here, place)
        if pids_are_known:
            yield from _held_by_others(gpu, here, place)
            own = pids[gpu["host"]] | _family(here)
            yield from _other_cluster(gpu, claimants[gpu["uuid"]], own, place)


def _family(workers: list[Facts]) -> set[int]:
    """The PIDs of workers, and of the processes that their tasks have started."""
    return {pid for worker in workers for pid in (worker["pid"], *worker["children"])}


def _accounted_for(worker: Facts, gpu: Facts) -> int:
    """The least that a worker holds, by its own count. For when NVML does not say."""
    if "managed=True" in worker["pieces"].get(usage.POOL, {}).get("asked", ""):
        return 0  # Managed memory need not be on the GPU.
    own = use_of(worker, gpu)
    return int(max(own["pool-reserved"] or 0, own["data"] or 0))


def _over_share(gpu: Facts, here: list[Facts], place: str) -> Iterator[Finding]:
    for worker in here:
        slot, own = worker["slot"], use_of(worker, gpu)
        held = own["held"] or _accounted_for(worker, gpu)
        if slot and slot["workers-per-gpu"] > 1 and held > slot["memory"] * _WELL_OVER:
            message = (
                f"worker {worker['name']} holds {format_bytes(held)} of {place}, but "
                f"its share is {format_bytes(slot['memory'])}"
            )
            fix = (
                "Hold it to its share with MemoryShare (--gpu-profile deep-learning) "
                "or a pool (--rmm-pool-size), make its tasks smaller, or lower "
                "--workers-per-gpu"
            )
            if own["cap"] is not None:
                message += f", and MemoryShare caps it at {format_bytes(own['cap'])}"
                fix = (
                    "MemoryShare holds only PyTorch, JAX, TensorFlow and CuPy, and a "
                    "limit of your own wins. Drop any such limit, put other libraries "
                    "in a pool (--rmm-pool-size), or lower --workers-per-gpu"
                )
            yield Finding("warning", "over its share", message, fix)


def _held_by_others(gpu: Facts, here: list[Facts], place: str) -> Iterator[Finding]:
    if not gpu["total"]:
        return
    uses = {worker["pid"]: use_of(worker, gpu) for worker in here}
    started = {
        p for p, use in uses.items() if use["context"] != "absent" and use["cuda"]
    }
    sizes = {p["pid"]: p["bytes"] for p in gpu["processes"] if p["bytes"] is not None}
    family = _family(here)
    children = family - uses.keys()
    # In a container NVML gives the host's PIDs, so that none of ours is among them.
    has_our_pids = bool(family & sizes.keys()) or not children
    if started <= sizes.keys() and has_our_pids:
        nbytes = gpu["used"] - sum(sizes.get(pid, 0) for pid in family)
        others = [p for p in gpu["processes"] if p["pid"] not in family]
        others.sort(key=lambda process: -(process["bytes"] or 0))
        amount = format_bytes(max(nbytes, 0))
        who = some(list(map(_process, others))) or "NVML does not list them"
    elif len(gpu["processes"]) > len(started) + len(children):
        # The PIDs are not ours, but their number shows that another program is there.
        nbytes = gpu["used"] - sum(_accounted_for(worker, gpu) for worker in here)
        amount = f"up to {format_bytes(max(nbytes, 0))}"
        who = "NVML does not tell their part from that of running tasks and caches"
    else:
        return
    if nbytes > gpu["total"] / 2:
        yield Finding(
            "warning",
            "GPU held by others",
            f"other processes hold {amount} of the {format_bytes(gpu['total'])} of "
            f"{place} ({who}), which leaves little for {_workers(here)}",
            "Stop them, or restart the workers on other GPUs with --devices. "
            "`dask gpusetup devices` on that host shows which are free",
        )


def _other_cluster(
    gpu: Facts, claimants: list[Any], own: set[int], place: str
) -> Iterator[Finding]:
    """``claimants`` has the claims that each of our workers sees on the GPU."""
    # Claims show workers that have a set-up, of any user. Processes show any Dask
    # worker, but only of this user and container.
    claims = min(map(len, filter(None, claimants)), default=0)
    strangers = [
        p for p in gpu["processes"] if p["dask-worker"] and p["pid"] not in own
    ]
    if count := max(claims - len(claimants), len(strangers)):
        which = f" ({some(list(map(_process, strangers)))})" if strangers else ""
        yield Finding(
            "warning",
            "other cluster",
            f"{place} has, besides {some(gpu['workers'])}, {count} worker(s) of "
            f"another cluster, or still to join this one{which}",
            "Close the other cluster, or give each its own GPUs with --devices. With "
            "--when-full error, a worker refuses a GPU that is taken",
        )


def _claimed_gpus(worker: Facts) -> Iterator[tuple[str, Any]]:
    # A worker that could not describe its pieces reports no slot, but has its claims.
    unread = worker["error"] or worker["pieces-error"]
    for gpu in worker["gpus"] if worker["slot"] or unread else ():
        yield gpu["assigned"] or gpu["uuid"], gpu["claims"]


def _workers(workers: list[Facts]) -> str:
    return f"worker{'s' * (len(workers) > 1)} {names_of(workers)}"


def _process(process: Facts) -> str:
    text = f"{process['name'] or 'process'} with PID {process['pid']}"
    if parent := process["child-of"]:
        text += f" (a child of worker {parent})"
    return f"{text} has {format_bytes(process['bytes'])}" if process["bytes"] else text
