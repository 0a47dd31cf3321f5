"""``dask gpusetup devices``."""

from __future__ import annotations

from dataclasses import asdict

import click
from dask.utils import format_bytes

from dask_gpusetup.cli.output import one_line_errors, print_json, print_table
from dask_gpusetup.diagnostics.text import ranges
from dask_gpusetup.hardware import inventory


@click.command()
@click.option("--all", "everything", is_flag=True, help="Include hidden GPUs.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--count", is_flag=True, help="Print only how many there are.")
@one_line_errors()
def devices(everything: bool, as_json: bool, count: bool) -> None:
    """List the GPUs that a worker started here could use."""
    host = inventory.read_host()
    visible, problems = inventory.inherited(host)
    for problem in problems:
        click.echo(f"Warning: {problem}", err=True)
    found = host.devices if everything else visible
    if count:
        click.echo(len(found))
    elif as_json:
        print_json([asdict(device) for device in found])
    elif not found:
        click.echo(f"No GPU is visible: {inventory.why_hidden(host)}.")
    else:
        print_table(
            ["Index", "Name", "Memory", "CPUs", "UUID"],
            [
                [
                    device.index,
                    device.name,
                    format_bytes(device.total_memory)
                    + (", unified" if device.unified_memory else ""),
                    ranges(device.cpus),
                    device.uuid,
                ]
                for device in found
            ],
        )
