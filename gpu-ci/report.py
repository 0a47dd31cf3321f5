"""The results of a run, and the Markdown page that shows them."""

import datetime
import platform
import re
from collections import Counter
from dataclasses import dataclass, field

from steps import Benchmark, Tests


@dataclass
class Results:
    gpus: list[dict] = field(default_factory=list)
    simulated: bool = False
    cuda: tuple[int, int] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    #: Requirements that could not be installed, with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    tests: Tests | None = None
    benchmarks: dict[str, Benchmark] = field(default_factory=dict)
    stopped: str | None = None

    def problems(self):
        """Why the run has failed, in sentences. A missed target is not among them."""
        found = [self.stopped] if self.stopped else []
        if self.tests:
            if failed := self.tests.that("failed"):
                found.append(f"{len(failed)} of {len(self.tests.cases)} tests failed.")
            elif not self.tests.that("passed"):
                found.append("No test ran. See tests.log.")
            elif self.tests.status:
                found.append(f"pytest ended with status {self.tests.status}.")
        for name, benchmark in self.benchmarks.items():
            if benchmark.status:
                found.append(f"Benchmark {name} ended with status {benchmark.status}.")
        return found


def render(results):
    problems = results.problems()
    today = datetime.datetime.now(datetime.UTC)
    parts = [f"# GPU run: {'FAILED' if problems else 'passed'}", *problems]
    if results.simulated:
        parts.append("**The GPUs were SIMULATED. Nothing here was run on hardware.**")
    parts.append(
        f"{today:%Y-%m-%d %H:%M} UTC; {platform.platform()}; "
        f"Python {platform.python_version()}."
    )
    if results.cuda:
        parts.append("The driver supports CUDA {}.{}.".format(*results.cuda))
    gpus = [(g["name"], g["total_memory"] // 2**20, g["uuid"]) for g in results.gpus]
    parts.append(_table(["GPU", "MiB", "UUID"], gpus))
    parts.append(_table(["Package", "Version"], results.versions.items()))
    parts.append(_table(["Not installed", "Why"], results.left_out.items()))
    if results.tests:
        parts += _tests(results.tests)
    if results.benchmarks:
        parts += _benchmarks(results.benchmarks)
    return "\n\n".join(filter(None, parts)) + "\n"


def _tests(tests):
    outcomes = ("passed", "failed", "skipped")
    yield "## Tests"
    counts = Counter((c.name.partition("::")[0], c.outcome) for c in tests.cases)
    modules = sorted({module for module, _ in counts})
    rows = [(module, *(counts[module, o] for o in outcomes)) for module in modules]
    yield _table(["Module", *outcomes], rows)
    yield _table(["Failed", "Why"], [(c.name, c.reason) for c in tests.that("failed")])
    reasons = Counter(case.reason for case in tests.that("skipped"))
    yield _table(["Skipped because", "Tests"], reasons.most_common())


def _benchmarks(benchmarks):
    yield "## Benchmarks"
    missed = sum(benchmark.output.count("MISSED") for benchmark in benchmarks.values())
    yield f"Targets missed: {missed}."
    for name, benchmark in benchmarks.items():
        yield f"### {name}" + (": FAILED" if benchmark.status else "")
        yield re.sub("^## ", "#### ", benchmark.output, flags=re.MULTILINE)


def _table(header, rows):
    if not (rows := list(rows)):
        return ""
    cells = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in cells)


def _escaped(cell):
    return re.sub(r"[\\|<`*]", r"\\\g<0>", str(cell))
