"""What is wrong across a cluster."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from dask.utils import format_bytes

from dask_gpusetup.diagnostics.finding import FEWER_THREADS, MOST_THREADS, Finding, some
from dask_gpusetup.diagnostics.gpu_problems import gpu_problems
from dask_gpusetup.diagnostics.incidents import faulty_since, incident_problems
from dask_gpusetup.diagnostics.text import as_text, with_units
from dask_gpusetup.diagnostics.worker_problems import worker_problems
from dask_gpusetup.diagnostics.workers import Facts, by_gpu, gpu_label, names_of

# Dask's settings that should match. Not memory-limit, since hosts differ in memory.
_SAME_EVERYWHERE = ("memory-target", "memory-spill", "memory-pause", "comm-timeouts")
_ABSENT = "none"
# Less than this passes through the host in a few seconds, which UCX is not worth.
_MUCH_BYTES = 10 * 2**30


def find_problems(workers: list[Facts], gpus: list[Facts]) -> list[Finding]:
    answering = [worker for worker in workers if not worker["error"]]
    found = [
        *_not_answering(workers),
        *worker_problems(answering),
        *incident_problems(gpus),
        *gpu_problems(workers, gpus),
        *_misplaced(answering),
        *_sharing(workers, gpus),
        *_without_setup(answering),
        *_differing([worker for worker in answering if worker["pieces"]]),
        *_many_threads(answering),
        *_ucx_warnings(answering),
        *_unused_nvlinks(answering),
    ]
    return sorted(found, key=lambda problem: problem.level != "fault")


def _not_answering(workers: list[Facts]) -> Iterator[Finding]:
    for worker in workers:
        if worker["error"]:
            yield Finding(
                "fault",
                "not answering",
                f"{worker['name']} ({worker['address']}): {worker['error']}",
                "See its log and `nvidia-smi`. It may be dead, in a call that holds "
                "the GIL, or on a wedged GPU",
            )
        elif worker["pieces-error"]:
            yield Finding(
                "warning",
                "piece",
                f"a piece on {worker['name']} cannot give its status: "
                f"{worker['pieces-error']}",
                "Fix the function that the piece gives as Applied(status=...)",
            )


def _misplaced(workers: list[Facts]) -> Iterator[Finding]:
    moved = []
    for worker in filter(lambda worker: worker["slot"], workers):
        if wrong := [
            g for g in worker["gpus"] if g["assigned"] not in (None, g["uuid"])
        ]:
            yield Finding(
                "fault",
                "wrong GPU",
                f"{worker['name']} was assigned {wrong[0]['assigned']}, but CUDA "
                f"computes on {wrong[0]['uuid']}",
                "Let nothing in the worker change CUDA_VISIBLE_DEVICES or pick a "
                "device, and keep CUDAContext in the set-up",
            )
        elif worker["cuda"] and worker["cuda"]["ordinal"]:
            moved.append(worker)
    if moved:
        yield Finding(
            "warning",
            "not device 0",
            f"on {names_of(moved)} CUDA had started before the set-up came, so the "
            "worker's GPU is the current device, but not device 0",
            "If your code names device 0, start workers with --preload dask_gpusetup",
        )


def _sharing(workers: list[Facts], gpus: list[Facts]) -> Iterator[Finding]:
    idle = defaultdict(list)
    for gpu in gpus:
        if not (gpu["workers"] or gpu["busy"] or faulty_since(gpu)):
            idle[gpu["host"]].append(gpu)
    users, crowds = by_gpu(workers), defaultdict(list)
    for gpu in (gpu for gpu in gpus if len(gpu["workers"]) > 1):
        crowds[tuple(gpu["workers"])].append(gpu)
    for shared in crowds.values():
        host, sharers = shared[0]["host"], users[shared[0]["uuid"]]
        slots = [worker["slot"] for worker in sharers if not worker["error"]]
        planned = all(s and s["workers-per-gpu"] >= len(sharers) for s in slots)
        # Sharing that was asked for is wrong only if the workers had the choice.
        choices = {uuid for slot in slots if slot for uuid in slot["peers"]}
        unused = [gpu for gpu in idle[host] if not planned or gpu["uuid"] in choices]
        crowd = f"{names_of(sharers)} share {_named(shared)} on {host}"
        if len(unused) >= len(shared):
            yield Finding(
                "fault",
                "idle GPU",
                f"{crowd}, while {_named(unused)} {'are' if unused[1:] else 'is'} idle",
                "Restart them with --preload dask_gpusetup, and with every GPU in "
                "CUDA_VISIBLE_DEVICES and --devices",
            )
        elif not planned:
            lever = f"give each --workers-per-gpu {len(sharers)}"
            if any(worker["gpus"][1:] for worker in sharers):
                lever = "give them all a set-up, and one gpusetup.claims-directory"
            yield Finding(
                "warning",
                "shared GPU",
                f"{crowd}, and their shares add up to more than the whole",
                f"Start fewer workers, or {lever}",
            )


def _named(gpus: list[Facts]) -> str:
    return f"GPU{'s' * (len(gpus) > 1)} {some(list(map(gpu_label, gpus)), most=8)}"


def _without_setup(workers: list[Facts]) -> Iterator[Finding]:
    if bare := [w for w in workers if not w["pieces"] and not w["pieces-error"]]:
        yield Finding(
            "warning",
            "no set-up",
            f"there is no set-up on {names_of(bare)}",
            "Start workers with --preload dask_gpusetup (and --gpu-profile cpu for "
            "those that are to have no GPU), or use client.register_plugin",
        )


def _differing(workers: list[Facts]) -> Iterator[Finding]:
    # Groups are meant to differ, and so are CPU and GPU workers.
    kinds = defaultdict(list)
    for worker in workers:
        kinds[worker["group"], bool(worker["gpu"])].append((worker, _settings(worker)))
    for alike in kinds.values():
        for name in dict.fromkeys(name for _, settings in alike for name in settings):
            holders = defaultdict(list)
            for worker, settings in alike:
                holders[settings.get(name, _ABSENT)].append(worker)
            if len(holders) > 1:
                shown = list(map(with_units, holders))
                if len(set(shown)) < len(holders):  # Rounding hides the difference.
                    shown = list(holders)
                places = map(names_of, holders.values())
                values = [f"{v} on {on}" for v, on in zip(shown, places, strict=True)]
                yield Finding(
                    "warning",
                    "settings differ",
                    f"{name} is {'; '.join(values)}",
                    "Compare `dask gpusetup plan` where they run: it names each "
                    "setting's source. Workers that are meant to differ belong in "
                    "different groups",
                )


def _settings(worker: Facts) -> dict[str, str]:
    settings = {
        # A function's repr holds its address, which differs in each process.
        section: re.sub(" at 0x[0-9a-f]+", "", piece["asked"])
        for section, piece in worker["pieces"].items()
    }
    if asked := settings.get("device-assignment"):
        # Workers that are started one by one may each name their own GPU.
        settings["device-assignment"] = re.sub(r"devices=\([^)]*\)(, )?", "", asked)
    settings["transports"] = as_text(worker["transports"])
    return settings | {name: as_text(worker["dask"][name]) for name in _SAME_EVERYWHERE}


def _many_threads(workers: list[Facts]) -> Iterator[Finding]:
    def per_gpu(worker: Facts) -> int:
        return math.ceil(int(worker["threads"]) / len(worker["gpus"]))

    if many := [w for w in workers if w["slot"] and per_gpu(w) > MOST_THREADS]:
        most = max(map(per_gpu, many))
        message = f"up to {most} tasks run on one GPU at once, on {names_of(many)}"
        yield Finding("warning", "threads", message, FEWER_THREADS)


def _ucx_warnings(workers: list[Facts]) -> Iterator[Finding]:
    holders = defaultdict(list)
    for worker in workers:
        status = worker["pieces"].get("ucx-config", {}).get("status", {})
        for warning in status.get("warnings", ()):
            holders[warning].append(worker)
    for warning, on in holders.items():
        fix = "Try UCX there with `dask gpusetup doctor`, or drop that UCX setting"
        yield Finding("warning", "UCX", f"on {names_of(on)}, {warning}", fix)


def _unused_nvlinks(workers: list[Facts]) -> Iterator[Finding]:
    by_address = {worker["address"]: worker for worker in workers}
    total, senders = 0, []
    for worker in workers:
        if any(name.startswith("ucx") for name in worker["transports"]):
            continue
        joined = {uuid for pair in worker["nvlinks"] for uuid in pair}
        joined -= {gpu["uuid"] for gpu in worker["gpus"]}
        if nbytes := sum(
            sent
            for address, sent in worker["sent-through-host"].items()
            if address in by_address
            and any(gpu["uuid"] in joined for gpu in by_address[address]["gpus"])
        ):
            total += nbytes
            senders.append(worker)
    if total >= _MUCH_BYTES:
        yield Finding(
            "warning",
            "unused NVLink",
            f"{names_of(senders)} sent {format_bytes(total)} of device data through "
            "host memory, to GPUs that NVLink joins to theirs",
            "UCX would send it over NVLink. Install the extra ucx-cu12 or ucx-cu13, "
            "and use the profile `ucx` and a scheduler at ucx://",
        )
