"""Run the tests and the benchmarks that need real GPUs, and write a report.

This needs only Python 3.11 or later, and installs the rest in a virtual environment.
"""

import argparse
import functools
import math
import signal
import sys
import time
from pathlib import Path

import host
import packages
import report
import scripts
import stages
import steps

ROOT = Path(__file__).resolve().parent.parent
# The short form leaves half a minute of its eight for starting and stopping.
QUICK_SECONDS = 450
FULL_SECONDS = 3.5 * 3600


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--output",
        type=Path,
        default=ROOT / "build/gpu-ci",
        metavar="DIR",
        help="where the report and the logs go (default: build/gpu-ci)",
    )
    add("--cuda", choices=["12", "13"], help="whose wheels (default: the driver's)")
    add("--rapids", action="store_true", help="cuML, cudf-polars; no PyTorch or JAX")
    add("--quick", action="store_true", help="end within 8 minutes, installing aside")
    add(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help=f"default: {FULL_SECONDS:g}, or {QUICK_SECONDS} with --quick",
    )
    add("-k", metavar="EXPRESSION", help="run only the tests that match, as in pytest")
    add("--benchmarks", nargs="*", metavar="NAME", help="run only these, or none")
    add("--allow-simulator", action="store_true", help="to try out this command itself")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--wheels", type=Path, metavar="DIR", help="install from DIR, offline")
    source("--download", type=Path, metavar="DIR", help="only fill DIR for --wheels")
    source("--no-install", action="store_true", help="use this Python as it is")
    options = parser.parse_args()

    if options.time_limit is None:
        options.time_limit = QUICK_SECONDS if options.quick else FULL_SECONDS
    if not 0 < options.time_limit < math.inf:
        parser.error(f"--time-limit {options.time_limit:g}: give seconds, more than 0")
    known = scripts.find_benchmarks(ROOT)
    if unknown := set(options.benchmarks or ()) - set(known):
        parser.error(f"no benchmark {min(unknown)!r}. Choose from {', '.join(known)}")
    if options.wheels and not options.wheels.is_dir():
        parser.error(f"{options.wheels} is not a folder. Fill one with --download")
    if options.download and not options.cuda:
        parser.error(
            "--download needs --cuda 12 or --cuda 13, for the GPU host's driver"
        )
    if options.benchmarks is not None:
        known = {name: known[name] for name in options.benchmarks}
    options.benchmarks, options.output = known, options.output.resolve()
    return options


def run(options, results):
    began, output = time.monotonic(), options.output
    save = functools.partial(report.save, results, output)
    save()
    results.gpus = host.find_gpus(ROOT, min(300, options.time_limit))
    results.simulated = host.is_simulated()
    if results.simulated and not options.allow_simulator:
        raise steps.Stop(
            "These GPUs are simulated. Run this on a host with a real one, or add "
            "--allow-simulator to try out the command itself."
        )
    results.cuda = host.cuda_version()

    python = sys.executable
    if not options.no_install:
        results.running = "installing"
        save()
        cuda = options.cuda or host.wheel_series(results.cuda)
        pip = packages.Pip(output, options.wheels)
        results.left_out = pip.install(*packages.wanted(ROOT, cuda, options.rapids))
        python, began = pip.python, time.monotonic()
    results.versions = packages.versions(python)
    if options.no_install:
        results.left_out = packages.absent(results.versions)

    env = host.environment(python, ROOT)
    setting = stages.Setting(
        python, ROOT, env, output, options.quick, options.time_limit, began, save
    )
    stages.run_stages(setting, results, options.k)


def download(options):
    required, optional = packages.wanted(ROOT, options.cuda, options.rapids)
    pip = packages.Pip(options.output)
    left_out = pip.download(ROOT, required, optional, options.download)
    for requirement, reason in left_out.items():
        print(f"Left out {requirement}: {reason}")
    print(f"Copy {options.download} to the GPU host, and name it there with --wheels.")


def stop_on_signal(number, _):
    # A second signal must not break off the ending of the steps' processes.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    raise steps.Stop(f"The run was cut off by {signal.Signals(number).name}.")


def main():
    options = parse_options()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop_on_signal)
    options.output.mkdir(parents=True, exist_ok=True)
    results = report.Results(benchmarks=options.benchmarks)
    try:
        if options.download:
            return download(options)
        steps.clear(options.output)
        run(options, results)
    except steps.Stop as stop:
        if options.download:
            return str(stop)
        results.stopped = str(stop)
    results.running = None
    report.save(results, options.output)
    print(f"The report is in {options.output / 'report.md'}", flush=True)
    if problems := results.problems():
        return f"FAILED: {' '.join(problems)}"
    return None


if __name__ == "__main__":
    sys.exit(main())
