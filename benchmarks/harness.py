"""What every benchmark shares: the choice of driver, and the table of results."""

import argparse
import os
import platform
import subprocess
import sys
from dataclasses import dataclass

from dask_gpusetup import visible_devices
from dask_gpusetup.testing import Simulator
from dask_gpusetup.testing._machine import MACHINE_VARIABLE


@dataclass
class Figure:
    what: str
    ours: float
    peer: float
    unit: str = ""
    #: The target in words, and whether this run met it.
    target: str = ""
    met: bool | None = None


def start(description, gpus=4):
    """Return the options. Without a GPU, run the script again on the simulator."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="fewer, smaller rounds")
    options = parser.parse_args()
    if not visible_devices():
        with Simulator(gpus) as simulator:
            env = os.environ | simulator.env
            for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"):
                env.pop(name, None)
            sys.exit(subprocess.run([sys.executable, *sys.argv], env=env).returncode)
    options.simulated = MACHINE_VARIABLE in os.environ
    return options


def show(title, figures, options, peer="peer"):
    """Print a Markdown table that says what it was measured on."""
    devices = visible_devices()
    gpus = f"{len(devices)} x {devices[0].name}"
    if options.simulated:
        gpus = f"{len(devices)} SIMULATED GPUs, so these are not GPU figures"
    print(f"\n## {title}\n")
    print(f"{len(os.sched_getaffinity(0))} {platform.machine()} cores; {gpus}.\n")
    print(f"| | {peer} | ours | ratio | target |\n|---|---|---|---|---|")
    for f in figures:
        ratio = f"{f.ours / f.peer:.2f}" if f.peer else "-"
        verdict = {True: ": met", False: ": MISSED", None: ""}[f.met]
        amounts = " | ".join(f"{n:.4g} {f.unit}".strip() for n in (f.peer, f.ours))
        print(f"| {f.what} | {amounts} | {ratio} | {f.target}{verdict} |", flush=True)
