"""The results of a run, and the Markdown page and the JUnit file that show them."""

import datetime
import platform
import re
from collections import Counter
from dataclasses import dataclass, field
from xml.etree import ElementTree

from scripts import Benchmark
from stages import GPU_BENCHMARKS
from suite import Case, unfinished

_OUTCOMES = ("passed", "failed", "skipped", "unfinished")


@dataclass
class Results:
    gpus: list[dict] = field(default_factory=list)
    simulated: bool = False
    cuda: tuple[int, int] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    #: Requirements that could not be installed, with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    #: None until the tests have been found.
    cases: list[Case] | None = None
    benchmarks: dict[str, Benchmark] = field(default_factory=dict)
    stopped: str | None = None
    #: What the run is doing, or None once it is over.
    running: str | None = "starting"

    def problems(self):
        """Why the run has failed, in sentences. A missed target is not among them."""
        found = [self.stopped] if self.stopped else []
        counts = Counter(case.outcome for case in self.cases or ())
        if counts["failed"]:
            found.append(f"{counts['failed']} of {counts.total()} tests failed.")
        for name, benchmark in self.benchmarks.items():
            if benchmark.outcome == "failed":
                found.append(f"Benchmark {name} {benchmark.reason}.")
        if self.running or self.stopped:
            return found
        if counts["unfinished"]:
            found.append(f"Time ran out for {counts['unfinished']} tests.")
        elif not counts["passed"] + counts["failed"]:
            found.append("No test ran. See tests.log.")
        for name in self.unfinished_benchmarks():
            if name in GPU_BENCHMARKS:
                found.append(f"Time ran out for benchmark {name}.")
        return found

    def unfinished_benchmarks(self):
        return [n for n, b in self.benchmarks.items() if b.outcome == "unfinished"]


def save(results, output):
    """Each file is replaced whole, so a run that is killed leaves the last one."""
    files = {"report.md": render(results)}
    if results.cases is not None:
        files["tests.xml"] = _junit(results.cases)
    for name, text in files.items():
        (draft := output / ".draft").write_text(text)
        draft.replace(output / name)


def render(results):
    problems, left = results.problems(), results.unfinished_benchmarks()
    verdict = "INCOMPLETE" if results.running or left else "passed"
    today = datetime.datetime.now(datetime.UTC)
    parts = [f"# GPU run: {'FAILED' if problems else verdict}", *problems]
    if results.running:
        parts.append(f"This was written before the end, at: {results.running}.")
    if results.cases is not None and left:
        parts.append(f"Benchmarks that did not finish: {', '.join(left)}.")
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
    if results.cases is not None:
        parts += [*_tests(results.cases), *_benchmarks(results.benchmarks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _tests(cases):
    yield "## Tests"
    counts, seconds = Counter(), Counter()
    for case in cases:
        counts[case.module, case.outcome] += 1
        seconds[case.module] += case.seconds
    rows = [
        (module, *(counts[module, o] for o in _OUTCOMES), round(seconds[module]))
        for module in sorted(seconds)
    ]
    yield _table(["Module", *_OUTCOMES, "seconds"], rows)
    failed = [(case.name, case.reason) for case in cases if case.outcome == "failed"]
    yield _table(["Failed", "Why"], failed)
    reasons = Counter(case.reason for case in cases if case.outcome == "skipped")
    yield _table(["Skipped because", "Tests"], reasons.most_common())
    functions = Counter(case.name.partition("[")[0] for case in unfinished(cases))
    yield _table(["Unfinished", "Tests"], functions.items())


def _benchmarks(benchmarks):
    if not benchmarks:
        return
    yield "## Benchmarks"
    missed = sum(benchmark.output.count("MISSED") for benchmark in benchmarks.values())
    yield f"Targets missed: {missed}."
    for name in sorted(benchmarks, key=lambda name: name not in GPU_BENCHMARKS):
        benchmark = benchmarks[name]
        outcome = benchmark.outcome
        yield f"### {name}" + ("" if outcome == "passed" else f": {outcome.upper()}")
        yield benchmark.reason if outcome == "skipped" else ""
        yield re.sub("^## ", "#### ", benchmark.output, flags=re.MULTILINE)


def _junit(cases):
    suite = ElementTree.Element("testsuite", name="gpu", tests=str(len(cases)))
    for case in cases:
        module, _, name = case.name.partition("::")
        module = module.removesuffix(".py").replace("/", ".")
        element = ElementTree.SubElement(
            suite, "testcase", classname=module, name=name, time=f"{case.seconds:.3f}"
        )
        if case.outcome != "passed":
            tag = "failure" if case.outcome == "failed" else "skipped"
            message = case.reason or case.outcome
            ElementTree.SubElement(element, tag, message=message).text = case.details
    text = ElementTree.tostring(suite, encoding="unicode")
    # XML has no way to hold these control characters.
    return re.sub(r"[\0-\10\13-\37]", "?", f"<testsuites>{text}</testsuites>")


def _table(header, rows):
    if not (rows := list(rows)):
        return ""
    cells = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in cells)


def _escaped(cell):
    return re.sub(r"[\\|<`*]", r"\\\g<0>", str(cell))
