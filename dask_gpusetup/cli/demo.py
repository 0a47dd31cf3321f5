"""``dask gpusetup demo``."""

from __future__ import annotations

import os
import subprocess
import sys

import click

from dask_gpusetup.cli.output import one_line_errors
from dask_gpusetup.hardware.inventory import visible_devices

_SIMULATED_GPUS = 4


@click.command()
@one_line_errors()
def demo() -> None:
    """Start GPU workers, run tasks on them, and show who got which GPU."""
    if visible_devices():
        from dask_gpusetup.cli.demo_cluster import run

        run()
        return

    from dask_gpusetup.testing import Simulator, SimulatorUnavailableError

    click.echo(f"No GPU is visible, so this demo simulates {_SIMULATED_GPUS}.")
    hiding = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID")
    env = {name: value for name, value in os.environ.items() if name not in hiding}
    try:
        simulator = Simulator(gpus=_SIMULATED_GPUS)
    except SimulatorUnavailableError as error:
        raise click.ClickException(str(error)) from None
    # A process finds its driver when it starts, so a new one is needed.
    with simulator:
        command = [sys.executable, "-m", "dask_gpusetup.cli.demo_cluster"]
        sys.exit(subprocess.run(command, env=env | simulator.env).returncode)
