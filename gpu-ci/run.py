"""Run the tests and the benchmarks that need real GPUs, and write a report.

This needs only Python 3.11 or later, and installs the rest in a virtual environment.
"""

import argparse
import signal
import sys
from pathlib import Path

import host
import packages
import report
import steps

ROOT = Path(__file__).resolve().parent.parent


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
    add("--quick", action="store_true", help="run the benchmarks' short form")
    add("-k", metavar="EXPRESSION", help="run only the tests that match, as in pytest")
    add("--benchmarks", nargs="*", metavar="NAME", help="run only these, or none")
    add("--allow-simulator", action="store_true", help="to try out this command itself")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--wheels", type=Path, metavar="DIR", help="install from DIR, offline")
    source("--download", type=Path, metavar="DIR", help="only fill DIR for --wheels")
    source("--no-install", action="store_true", help="use this Python as it is")
    options = parser.parse_args()

    known = steps.benchmarks(ROOT)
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
    results.gpus = host.find_gpus(ROOT)
    results.simulated = host.is_simulated()
    if results.simulated and not options.allow_simulator:
        raise steps.Stop(
            "These GPUs are simulated. Run this on a host with a real one, or add "
            "--allow-simulator to try out the command itself."
        )
    results.cuda = host.cuda_version()

    python = sys.executable
    if not options.no_install:
        cuda = options.cuda or host.wheel_series(results.cuda)
        pip = packages.Pip(options.output, options.wheels)
        results.left_out = pip.install(*packages.wanted(ROOT, cuda))
        python = pip.python
    results.versions = packages.versions(python)

    env = host.environment(python, ROOT)
    results.tests = steps.run_tests(python, ROOT, env, options.output, options.k)
    for name, script in options.benchmarks.items():
        command = [python, script, *(["--quick"] if options.quick else [])]
        log = options.output / f"benchmark-{name}.log"
        results.benchmarks[name] = steps.run_benchmark(command, ROOT, env, log)


def download(options):
    required, optional = packages.wanted(ROOT, options.cuda)
    pip = packages.Pip(options.output)
    left_out = pip.download(ROOT, required, optional, options.download)
    for requirement, reason in left_out.items():
        print(f"Left out {requirement}: {reason}")
    print(f"Copy {options.download} to the GPU host, and name it there with --wheels.")


def main():
    options = parse_options()
    # So that a cancelled job takes its step's processes with it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    options.output.mkdir(parents=True, exist_ok=True)
    results = report.Results()
    try:
        if options.download:
            return download(options)
        steps.clear(options.output)
        run(options, results)
    except steps.Stop as stop:
        if options.download:
            return str(stop)
        results.stopped = str(stop)
    (path := options.output / "report.md").write_text(report.render(results))
    print(f"The report is in {path}", flush=True)
    if problems := results.problems():
        return f"FAILED: {' '.join(problems)}"
    return None


if __name__ == "__main__":
    sys.exit(main())
