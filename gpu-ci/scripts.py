"""Find the benchmarks, and run each with the GPUs to itself."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from steps import POLL_SECONDS, Process, append, read

_SECONDS = 1800
_SKIPPED = 77  # as in benchmarks/harness.py


@dataclass
class Benchmark:
    script: Path
    #: "passed", "failed", "skipped" or "unfinished"
    outcome: str = "unfinished"
    reason: str = ""
    output: str = ""


def find_benchmarks(root):
    """Every script but the harness, by name. One that measures nothing will fail."""
    scripts = sorted(root.glob("benchmarks/*.py"))
    return {s.stem: Benchmark(s) for s in scripts if s.stem != "harness"}


def run_benchmark(setting, benchmark, until):
    """Run it until that time, keeping what it prints as it goes."""
    if time.monotonic() > until:
        return
    command = [setting.python, "-u", benchmark.script, *["--quick"] * setting.quick]
    give_up = time.monotonic() + _SECONDS
    with tempfile.TemporaryDirectory(prefix="gpu-ci-") as folder:
        log, errors = Path(folder, "log"), Path(folder, "errors")
        try:
            with Process(command, log, errors, setting.env, setting.root) as process:
                while True:
                    status, output = process.poll(), read(log).strip()
                    if output != benchmark.output:
                        benchmark.output = output
                        setting.save()
                    if status is not None or time.monotonic() > min(until, give_up):
                        break
                    time.sleep(POLL_SECONDS)
        finally:
            text = f"=== {benchmark.script.stem}\n{read(log)}{read(errors)}\n"
            append(setting.output / "benchmarks.log", text)
        last_errors = read(errors).strip().splitlines()[-10:]

    if status == 0 and output:
        benchmark.outcome = "passed"
    elif status == _SKIPPED:
        benchmark.outcome, benchmark.reason = "skipped", "".join(last_errors[-1:])
    elif status is not None or give_up < until:
        reasons = {None: f"was stopped after {_SECONDS} s", 0: "printed nothing"}
        benchmark.outcome = "failed"
        benchmark.reason = reasons.get(status, f"ended with status {status}")
        benchmark.output += "\n\n" + "".join(f"    {line}\n" for line in last_errors)
    setting.save()
