"""Run the tests and the benchmarks, each with a log and a time limit."""

import os
import shlex
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from xml.etree import ElementTree

_ONE_TEST_SECONDS = 1000
_ALL_TESTS_SECONDS = 2 * 3600
_BENCHMARK_SECONDS = 1800
_TIMED_OUT = 124


class Stop(Exception):
    """Nothing further can run. The text says why, and what to do."""


@dataclass
class Case:
    name: str
    #: "passed", "failed" or "skipped"
    outcome: str
    reason: str = ""


@dataclass
class Tests:
    status: int
    cases: list[Case]

    def that(self, outcome):
        return [case for case in self.cases if case.outcome == outcome]


@dataclass
class Benchmark:
    status: int
    output: str


def clear(output):
    """Remove an earlier run's results, which could be taken for this one's."""
    names = ("report.md", "tests.xml", "tests.log", "install.log", "benchmark-*.log")
    for name in names:
        for path in output.glob(name):
            path.unlink()


def run_logged(command, log, timeout, errors=None, **options):
    """Run a command and return its status. Nothing that it started is left."""
    command = [str(word) for word in command]
    print(f"$ {shlex.join(command)}", flush=True)
    with log.open("ab") as output, (errors or log).open("ab") as error_output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=error_output,
            start_new_session=True,
            **options,
        )
        try:
            return process.wait(timeout)
        except subprocess.TimeoutExpired:
            os.write(error_output.fileno(), f"\nStopped after {timeout} s\n".encode())
            return _TIMED_OUT
        finally:
            # A worker left behind would hold the GPU that the next step needs.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_tests(python, root, env, output, expression):
    # Other test modules may import packages that are not installed here.
    modules = sorted(root.glob("tests/**/test_*.py"))
    marked = [
        path.relative_to(root)
        for path in modules
        if path.parent.name == "gpu" or "pytest.mark.gpu" in path.read_text()
    ]
    results = output / "tests.xml"
    command = [python, "-m", "pytest", "-v", "-m", "gpu", f"--junitxml={results}"]
    command += [f"--timeout={_ONE_TEST_SECONDS}", "--continue-on-collection-errors"]
    command += [*(["-k", expression] if expression else []), *marked]
    log = output / "tests.log"
    status = run_logged(command, log, _ALL_TESTS_SECONDS, cwd=root, env=env)
    found = ElementTree.parse(results).iter("testcase") if results.exists() else ()
    return Tests(status, [_case(element) for element in found])


def _case(element):
    name = "::".join(filter(None, [element.get("classname"), element.get("name")]))
    outcomes = {"failure": "failed", "error": "failed", "skipped": "skipped"}
    for tag, outcome in outcomes.items():
        if (detail := element.find(tag)) is not None:
            return Case(name, outcome, detail.get("message", "").partition("\n")[0])
    return Case(name, "passed")


def benchmarks(root):
    """The scripts by name, without the modules that they import."""
    scripts = sorted(root.glob("benchmarks/*.py"))
    return {s.stem: s for s in scripts if '__name__ == "__main__"' in s.read_text()}


def run_benchmark(command, root, env, log):
    errors = log.with_suffix(".stderr.log")
    status = run_logged(command, log, _BENCHMARK_SECONDS, errors, cwd=root, env=env)
    output = log.read_text(errors="replace").strip()
    if status:
        last = errors.read_text(errors="replace").strip().splitlines()[-10:]
        output += "\n\n" + "".join(f"    {line}\n" for line in last)
    return Benchmark(status, output)
