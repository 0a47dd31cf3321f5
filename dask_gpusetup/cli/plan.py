"""``dask gpusetup plan``."""

from __future__ import annotations

from typing import Any

import click

from dask_gpusetup.cli import plan_for
from dask_gpusetup.cli.output import one_line_errors, print_json, print_table
from dask_gpusetup.diagnostics.plan import dry_run
from dask_gpusetup.diagnostics.tables import grouped, in_force
from dask_gpusetup.diagnostics.text import as_text, printable
from dask_gpusetup.diagnostics.workers import gpu_label
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.hardware.inventory import VISIBLE
from dask_gpusetup.settings import flags, sources
from dask_gpusetup.settings.setup import GPUSetup


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@one_line_errors()
def plan(as_json: bool, **given: Any) -> None:
    """Show what workers started here would get, and where each setting is from.

    This starts no CUDA and claims no GPU.
    """
    if as_json and given["manager"]:
        raise ConfigError("--for prints the manager's own format. Drop --json.")
    setup = GPUSetup._from_layers(sources.all_layers(given))
    if (rendered := plan_for.render(setup, given)) is not None:
        click.echo(rendered)
        return
    found = dry_run(given)
    for warning in found["warnings"]:
        click.echo(f"Warning: {printable(warning)}", err=True)
    if as_json:
        print_json(found)
    else:
        _print(found)


plan.params += [*flags.click_options(), *plan_for.click_options()]


def _print(found: dict[str, Any]) -> None:
    workers = [{"name": str(n), **worker} for n, worker in enumerate(found["workers"])]
    print_table(["Worker", "GPU", "Model", "UUID", "CPUs", VISIBLE], map(_row, workers))
    click.echo()
    pieces = grouped("", ["Asked", "Would be"], workers, _figures)
    print_table(pieces.headings, pieces.rows)
    click.echo()
    print_table(
        ["Setting", "Value", "From"],
        ([s["setting"], as_text(s["value"]), s["source"]] for s in found["settings"]),
    )


def _row(worker: dict[str, Any]) -> list[str]:
    gpu = worker["gpu"]
    return [
        worker["name"],
        *([gpu_label(gpu), gpu["name"], gpu["uuid"]] if gpu else ["none", "-", "-"]),
        as_text(worker["cpus"], "cpus"),
        worker["env"].get(VISIBLE) or "-",
    ]


def _figures(worker: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [
        (p["asked"], in_force(p["stands-down"], p["figures"], {"cpus"}, exact=True))
        for p in worker["pieces"].values()
    ]
    return [*rows, ("tags", as_text(worker["tags"], exact=True) or "none")]
