"""``dask gpusetup plan``."""

from __future__ import annotations

import warnings
from typing import Any

import click

from dask_gpusetup.cli.output import one_line_errors, print_json, print_table
from dask_gpusetup.deploy._render import MANAGERS, flag_name, render
from dask_gpusetup.diagnostics.plan import dry_run
from dask_gpusetup.diagnostics.tables import grouped, in_force
from dask_gpusetup.diagnostics.text import as_text, printable
from dask_gpusetup.diagnostics.workers import gpu_label
from dask_gpusetup.errors import ConfigError, shortened
from dask_gpusetup.hardware.inventory import VISIBLE
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings import flags, sources

_COUNT = click.IntRange(1, 100_000)
#: The flags that describe a job, by keyword: type, placeholder and help. A `list` may
#: be repeated.
_JOB_FLAGS: dict[str, tuple[Any, str, str]] = {
    "gpus": (click.IntRange(0), "N", "GPUs for each job or Pod. Default: a worker's."),
    "gpu_type": (str, "MODEL", "The GPUs' model, in the manager's words."),
    "mig": (str, "PROFILE", "MIG instances, like 1g.10gb, in place of whole GPUs."),
    "cores": (_COUNT, "N", "CPU cores for each job or Pod."),
    "memory": (str, "SIZE", "Host memory for each job or Pod. Default: 16GiB a GPU."),
    "queue": (str, "NAME", "The queue or partition."),
    "scheduler": (str, "ADDRESS", "Default: $DASK_SCHEDULER_ADDRESS, read by the job."),
    "name": (str, "NAME", "The cluster's name, or the Helm release's. Default: dask."),
    "image": (str, "IMAGE", "A container image that has dask-gpusetup."),
    "machine_type": (str, "TYPE", "The workers' machine or instance type."),
    "jobs": (_COUNT, "N", "How many jobs, Pods or machines to start. Default: 1."),
    "cpu_jobs": (_COUNT, "N", "How many of them to start without GPUs, in addition."),
    "cpu_queue": (str, "NAME", "The queue or partition of those without GPUs."),
    "walltime": (str, "TIME", "A job's time limit, like 04:00:00 or 4h."),
    "account": (str, "NAME", "The account or project that a job is charged to."),
    "directive": (list, "LINE", "A further line of a job's header, like '-C a100'."),
    "worker_options": (
        str,
        "FILE",
        "A YAML file with any options of `dask worker`, like 'interface: ib0', and "
        "env. For Pods also namespace, volumes and volumeMounts.",
    ),
    "request_gpus": (bool, "", "Write no request for GPUs: jobs get whole nodes."),
    "resources": (list, "NAME=N", "Further Dask resources of each worker."),
    "limit": (list, "NAME=N", "A further resource of each Pod, like rdma/hca=1."),
    "node_selector": (list, "LABEL=VALUE", "A label that the Pods' nodes must have."),
    "pods_per_gpu": (_COUNT, "N", "How many Pods share a time-sliced GPU."),
}
_ALIASES = {"jobs": ["--replicas"], "cpu_jobs": ["--cpu-replicas"]}


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise click.UsageError(shortened(error.format_message()), ctx) from None


@click.command(cls=_Command)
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
    job = {name: given[name] for name in _JOB_FLAGS if given[name] not in (None, ())}
    if manager:
        if as_json:
            raise ConfigError("--for prints the manager's own format. Drop --json.")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            setup = GPUSetup._from_layers(sources.all_layers(given))
            text = render(setup, manager, job)
        for message in dict.fromkeys(str(problem.message) for problem in caught):
            click.echo(f"Warning: {message}", err=True)
        click.echo(text)
        return
    for name in job:
        raise ConfigError(f"{flag_name(name)} describes a job. Add --for, or drop it.")
    found = dry_run(given)
    for warning in found["warnings"]:
        click.echo(f"Warning: {printable(warning)}", err=True)
    if as_json:
        print_json(found)
    else:
        _print(found)


def _job_option(name: str, kind: Any, metavar: str, text: str) -> click.Option:
    names = [flag_name(name), *_ALIASES.get(name, ()), name]
    how: dict[str, Any] = {"type": kind, "metavar": metavar}
    if kind is bool:
        how = {"is_flag": True, "flag_value": False, "default": None}
    elif kind is list:
        how = {"multiple": True, "metavar": metavar}
    return click.Option(names, help=f"With --for. {text}", **how)


plan.params += flags.click_options()
plan.params += [_job_option(name, *row) for name, row in _JOB_FLAGS.items()]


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
    gpus = worker["gpus"]
    return [
        worker["name"],
        ",".join(map(gpu_label, gpus)) or "none",
        ", ".join(dict.fromkeys(gpu["name"] for gpu in gpus)) or "-",
        # A prefix is enough for CUDA, and keeps a row of several short.
        ",".join(gpu["uuid"][: 12 if gpus[1:] else None] for gpu in gpus) or "-",
        as_text(worker["cpus"], "cpus"),
        worker["env"].get(VISIBLE) or "-",
    ]


def _figures(worker: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [
        (p["asked"], in_force(p["stands-down"], p["figures"], {"cpus"}, exact=True))
        for p in worker["pieces"].values()
    ]
    return [*rows, ("tags", as_text(worker["tags"], exact=True) or "none")]
