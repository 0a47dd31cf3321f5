"""``dask gpusetup doctor``."""

from __future__ import annotations

import textwrap
from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from dask_gpusetup.cli.output import one_line_errors, print_json, terminal_width
from dask_gpusetup.diagnostics.doctor.examine import Examination
from dask_gpusetup.diagnostics.finding import Finding
from dask_gpusetup.diagnostics.text import printable
from dask_gpusetup.settings.flags import click_options
from dask_gpusetup.values import checked, seconds

_COLOURS = {"ok": "green", "note": "blue", "warning": "yellow", "fault": "red"}
_INDENT = " " * 9


@click.command()
@click.option(
    "--script",
    type=click.Path(exists=True, dir_okay=False),
    help="Run this script until it starts Dask, and name the line that starts CUDA.",
)
@click.argument("arguments", nargs=-1, metavar="[-- SCRIPT_ARGUMENTS]")
@click.option(
    "--nworkers",
    type=click.IntRange(1),
    help="How many workers will start here.  [default: one for each slot]",
)
@click.option("--nthreads", type=click.IntRange(1), help="The threads of each.")
@click.option(
    "--trials/--no-trials",
    default=True,
    help="Really try a context, a pool and UCX, in other processes.",
)
@click.option(
    "--timeout",
    default="60s",
    show_default=True,
    metavar="TIME",
    help="The longest that a trial, or a run of the script, may take.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for a bug report.")
@one_line_errors()
def doctor(
    script: str | None,
    arguments: tuple[str, ...],
    nworkers: int | None,
    nthreads: int | None,
    trials: bool,
    timeout: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Check that this host can run GPU workers with these settings.

    The exit status is 1 if there is a fault.
    """
    if arguments and not script:
        raise click.UsageError(
            f"{arguments[0]!r} is not an option. Name a script with --script."
        )
    argv = [script, *arguments] if script else []
    patience = checked("--timeout", timeout, seconds)
    examination = Examination(flags, nworkers, nthreads, argv, trials, patience)
    findings = []
    for finding in examination.findings():
        findings.append(finding)
        if not as_json:
            _print(finding)
    counts = Counter(finding.level for finding in findings)
    if as_json:
        print_json({**examination.facts, "findings": list(map(asdict, findings))})
    else:
        click.echo(f"\nFaults: {counts['fault']}. Warnings: {counts['warning']}.")
    if counts["fault"]:
        raise SystemExit(1)


doctor.params += click_options()


def _print(finding: Finding) -> None:
    paragraphs = [f"{finding.topic}: {finding.message.rstrip('.')}."]
    if finding.fix:
        paragraphs.append(f"Fix: {finding.fix.rstrip('.')}.")
    lines = [printable(paragraph) for paragraph in paragraphs]
    if width := terminal_width():
        room = max(width - len(_INDENT), 20)
        lines = [
            part
            for line in lines
            for part in textwrap.wrap(line, room, break_on_hyphens=False)
        ]
    level = click.style(finding.level.ljust(len(_INDENT)), fg=_COLOURS[finding.level])
    click.echo(level + f"\n{_INDENT}".join(lines))
