"""What every benchmark shares: the choice of driver, and the table of results."""

import argparse
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec

from dask_gpusetup import visible_devices
from dask_gpusetup.testing import Simulator
from dask_gpusetup.testing._machine import MACHINE_VARIABLE

#: The exit status by which gpu-ci knows a benchmark that lacks a package.
SKIPPED = 77


@dataclass
class Figure:
    what: str
    ours: float
    peer: float
    unit: str = ""
    #: The target in words, and whether this run met it.
    target: str = ""
    met: bool | None = None


def at_most(what, ours, peer, unit, ratio):
    return Figure(what, ours, peer, unit, f"at most {ratio}", ours <= ratio * peer)


def pinned_block(nbytes):
    from dask_gpusetup.spill.host_blocks import Block

    block = Block(nbytes, "data")
    block.pin(lambda: None)
    return block


def require(*modules):
    """Exit unless these are installed. They are not imported: that may start CUDA."""
    if absent := [name for name in modules if not find_spec(name)]:
        print(f"This benchmark needs {' and '.join(absent)}.", file=sys.stderr)
        sys.exit(SKIPPED)


def start(description, gpus=4, **lists):
    """Return the options. Without a GPU, run the script again on the simulator.

    ``lists`` are the help texts of further options, which take any number of values.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="fewer, smaller rounds")
    for name, text in lists.items():
        parser.add_argument(f"--{name}", nargs="*", default=[], help=text)
    options = parser.parse_args()
    if not visible_devices():
        with Simulator(gpus) as simulator:
            env = os.environ | simulator.env
            for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"):
                env.pop(name, None)
            sys.exit(subprocess.run([sys.executable, *sys.argv], env=env).returncode)
    options.simulated = MACHINE_VARIABLE in os.environ
    return options


def show(title, figures, options, peer="peer", note=""):
    """Print a Markdown table that says what it was measured on."""
    devices = visible_devices()
    gpus = f"{len(devices)} x {devices[0].name}"
    if options.simulated:
        gpus = f"{len(devices)} SIMULATED GPUs, so these are not GPU figures"
    print(f"\n## {title}\n")
    cores = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    print(f"{cores}; {gpus}. {note}".strip(), end="\n\n")
    print(f"| | {peer} | ours | ratio | target |\n|---|---|---|---|---|")
    for f in figures:
        ratio = f"{f.ours / f.peer:.2f}" if f.peer else "-"
        verdict = {True: ": met", False: ": MISSED", None: ""}[f.met]
        amounts = " | ".join(f"{n:.4g} {f.unit}".strip() for n in (f.peer, f.ours))
        print(f"| {f.what} | {amounts} | {ratio} | {f.target}{verdict} |", flush=True)
