"""``dask gpusetup devices``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click
from dask.utils import format_bytes

from dask_gpusetup.cli.output import one_line_errors, print_json, print_table
from dask_gpusetup.diagnostics.text import printable, ranges
from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda.links import read_topology
from dask_gpusetup.hardware.cuda.occupancy import read_occupancy
from dask_gpusetup.hardware.device import Device, Host
from dask_gpusetup.hardware.faults import find_faults

Facts = dict[str, Any]


@click.command()
@click.option("--all", "everything", is_flag=True, help="Include hidden GPUs.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--count", is_flag=True, help="Print only how many there are.")
@one_line_errors()
def devices(everything: bool, as_json: bool, count: bool) -> None:
    """List the GPUs that a worker started here could use, and who is using them."""
    host = inventory.read_host()
    visible, problems = inventory.inherited(host)
    for problem in problems:
        click.echo(f"Warning: {problem}", err=True)
    found = host.devices if everything else visible
    if count:
        # Scripts start this many workers, and none of them would take a faulty GPU.
        click.echo(len(found) - (0 if everything else len(find_faults(found))))
    elif as_json:
        print_json(_read_facts(found, visible, host))
    elif found:
        _print(_read_facts(found, visible, host))
    else:
        click.echo(f"No GPU is visible: {inventory.why_hidden(host)}.")


def _read_facts(
    found: Sequence[Device], visible: Sequence[Device], host: Host
) -> list[Facts]:
    if not found:
        return []
    occupancy, faults, claims = (
        read_occupancy(found),
        find_faults(found),
        _claims(found),
    )
    linked = (island for island in read_topology(found).islands if len(island) > 1)
    islands = {d: number for number, island in enumerate(linked) for d in island}
    # What selects each device in CUDA_VISIBLE_DEVICES. A MIG instance needs its UUID,
    # since an index would stand for all of its card's instances.
    selectors = {
        device: device.uuid if device.is_mig else str(position)
        for position, card in enumerate(inventory.cuda_order(host))
        for device in card.devices
    }
    return [
        asdict(device)
        | {
            "selector": selectors[device],
            "visible": device in visible,
            "free_memory": occupancy[device].free,
            "drives_display": occupancy[device].drives_display,
            "processes": [asdict(process) for process in occupancy[device].processes],
            "claims": claims.get(device),
            "island": islands.get(device),
            "fault": str(faults[device].error()) if device in faults else None,
        }
        for device in found
    ]


def _claims(found: Sequence[Device]) -> dict[Device, list[float]]:
    from dask_gpusetup.hardware import claims  # Linux only

    try:
        return claims.shares_by_device(found, claims.claims_directory())
    except SetupError as error:
        click.echo(f"Warning: {printable(error)}", err=True)
        return {}


def _print(gpus: Sequence[Facts]) -> None:
    rows = [_row(gpu) for gpu in gpus]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    print_table(headings, [[row[heading] for heading in headings] for row in rows])
    for gpu in gpus:
        if gpu["fault"]:
            click.echo(f"No worker takes a faulty GPU. {printable(gpu['fault'])}")


def _row(gpu: Facts) -> dict[str, str]:
    is_mig, free = gpu["selector"] == gpu["uuid"], gpu["free_memory"]
    notes = {
        "faulty": gpu["fault"],
        "hidden": not gpu["visible"],
        "display": gpu["drives_display"],
        f"GPU {gpu['index']} in nvidia-smi": gpu["selector"] != str(gpu["index"]),
    }
    return {
        "Index": "by UUID" if is_mig else gpu["selector"],
        "Name": gpu["name"],
        "Memory": format_bytes(gpu["total_memory"])
        + (", unified" if gpu["unified_memory"] else ""),
        "Free": "unknown" if free is None else format_bytes(free),
        "Users": _users(gpu["processes"]),
        "Claims": _claims_text(gpu["claims"]),
        "Island": "" if gpu["island"] is None else str(gpu["island"]),
        "CPUs": ranges(gpu["cpus"]),
        "UUID": gpu["uuid"],
        "Notes": ", ".join(note for note, applies in notes.items() if applies),
    }


def _users(processes: Sequence[Facts]) -> str:
    pids = defaultdict(list)
    for process in processes:
        pids[process["user"] or "unknown"].append(str(process["pid"]))
    users = [f"{user} (pid {' '.join(own)})" for user, own in pids.items()]
    return ", ".join(users) or "none"


def _claims_text(shares: Sequence[float] | None) -> str:
    if not shares:
        return "unknown" if shares is None else "none"
    return f"{len(shares)} ({sum(shares):.0%})"
