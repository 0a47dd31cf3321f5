"""``dask gpusetup plan``."""

from __future__ import annotations

import warnings
from typing import Any

import click

from dask_gpusetup.cli.output import one_line_errors, print_json, print_table
from dask_gpusetup.deploy._render import MANAGERS, render
from dask_gpusetup.diagnostics.plan import dry_run
from dask_gpusetup.diagnostics.tables import grouped, in_force
from dask_gpusetup.diagnostics.text import as_text, printable
from dask_gpusetup.diagnostics.workers import gpu_label
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.hardware.inventory import VISIBLE
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings import flags, sources

#: The flags that describe a job, by keyword: type, placeholder and help.
_JOB_FLAGS: dict[str, tuple[Any, str, str]] = {
    "gpus": (click.IntRange(0), "N", "GPUs for each job, Pod or machine. Default: 1."),
    "gpu_type": (str, "MODEL", "The GPUs' model, in the manager's words."),
    "mig": (str, "PROFILE", "MIG instances, like 1g.10gb, in place of whole GPUs."),
    "cores": (click.IntRange(1), "N", "CPU cores for each job or Pod."),
    "memory": (str, "SIZE", "Host memory for each job or Pod. Default: 16GiB a GPU."),
    "queue": (str, "NAME", "The queue or partition."),
    "scheduler": (str, "ADDRESS", "Default: $DASK_SCHEDULER_ADDRESS, read by the job."),
    "name": (str, "NAME", "The cluster's name, or the Helm release's. Default: dask."),
    "image": (str, "IMAGE", "A container image that has dask-gpusetup."),
    "machine_type": (str, "TYPE", "The workers' machine or instance type."),
}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--for",
    "manager",
    type=click.Choice(list(MANAGERS), case_sensitive=False),
    help="Print this manager's job script, manifest or options. Needs no GPU.",
)
@one_line_errors()
def plan(as_json: bool, manager: str | None, **given: Any) -> None:
    """Show what workers started here would get, and where each setting is from.

    This starts no CUDA and claims no GPU.
    """
    job = {name: given[name] for name in _JOB_FLAGS if given[name] is not None}
    if manager:
        if as_json:
            raise ConfigError("--for prints the manager's own format. Drop --json.")
        setup = GPUSetup._from_layers(sources.all_layers(given))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            text = render(setup, manager, job)
        for problem in caught:
            click.echo(f"Warning: {problem.message}", err=True)
        click.echo(text)
        return
    for name in job:
        raise ConfigError(f"{_flag(name)} describes a job. Add --for, or drop it.")
    found = dry_run(given)
    for warning in found["warnings"]:
        click.echo(f"Warning: {printable(warning)}", err=True)
    if as_json:
        print_json(found)
    else:
        _print(found)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


plan.params += flags.click_options() + [
    click.Option([_flag(name)], type=kind, metavar=metavar, help=f"With --for. {text}")
    for name, (kind, metavar, text) in _JOB_FLAGS.items()
]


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
