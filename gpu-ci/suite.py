"""Find the tests that are marked ``gpu``, and run them in processes side by side."""

import json
import tempfile
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from steps import POLL_SECONDS, Process, Stop, append, read

_RECORD = Path(__file__).with_name("record.py")
_NO_TESTS = 5  # one of pytest's exit statuses


@dataclass
class Case:
    #: pytest's name for a test, or for a module that cannot be imported.
    name: str
    marks: list[str] = field(default_factory=list)
    #: Whether it watches or fills the GPU's memory, so that nothing may run beside it.
    alone: bool = False
    #: "passed", "failed", "skipped" or "unfinished"
    outcome: str = "unfinished"
    reason: str = ""
    details: str = ""
    seconds: float = 0

    @property
    def module(self):
        return self.name.partition("::")[0]


def unfinished(cases):
    return [case for case in cases if case.outcome == "unfinished"]


class Pytest:
    """One process that runs ``cases`` or, given none, describes all there are."""

    def __init__(self, setting, arguments, cases=()):
        self.cases = cases
        self.last_event = time.monotonic()
        self._log = setting.output / "tests.log"
        self._scratch = tempfile.TemporaryDirectory(prefix="gpu-ci-")
        self._folder = folder = Path(self._scratch.name)
        self._seen = 0
        if cases:
            (folder / "wanted").write_text(json.dumps([case.name for case in cases]))
        command = [setting.python, "-P", _RECORD, folder, "-v", "-m", "gpu"]
        command += [
            f"--basetemp={folder / 'tmp'}",
            "-p",
            "no:cacheprovider",
            *arguments,
        ]
        self.process = Process(command, folder / "log", None, setting.env, setting.root)

    def new_events(self):
        *lines, _ = read(self._folder / "events").split("\n")
        new, self._seen = lines[self._seen :], len(lines)
        if new:
            self.last_event = time.monotonic()
        return list(map(json.loads, new))

    def close(self):
        self.process.end()
        append(self._log, read(self._folder / "log") + "\n")
        self._scratch.cleanup()


def collect(setting, expression, until):
    """Every module is imported, so that no test depends on how it came by its mark."""
    arguments = ["--collect-only", "-qq", "--continue-on-collection-errors", "tests"]
    run = Pytest(setting, [*arguments, *(["-k", expression] if expression else [])])
    try:
        while (status := run.process.poll()) is None:
            if time.monotonic() > until:
                raise Stop("Time ran out while pytest collected the tests.")
            time.sleep(POLL_SECONDS)
        cases = [Case(**event) for event in run.new_events()]
    finally:
        run.close()
    if status not in (0, 1, _NO_TESTS) or (status == 1 and not cases):
        raise Stop(f"pytest ended with status {status}. See tests.log.")
    return cases


def run_tests(setting, cases, until, jobs=1):
    """Run those that have no result yet, until that time, and fill in their results.

    The cases of one function share a process, and so the fixtures of their module.
    """
    functions = {}
    for case in unfinished(cases):
        functions.setdefault(case.name.partition("[")[0], []).append(case)
    waiting, running = deque(functions.values()), []
    try:
        while (waiting or running) and time.monotonic() < until:
            while waiting and len(running) < jobs:
                batch = waiting.popleft()
                running.append(Pytest(setting, [batch[0].module], batch))
            time.sleep(POLL_SECONDS)
            for run in list(running):
                if _is_over(run, setting):
                    running.remove(run)
                    run.close()
                    if rest := unfinished(run.cases):
                        waiting.appendleft(rest)
    finally:
        for run in running:
            run.close()


def _is_over(run, setting):
    """Take in new results. A crash or a hang fails the test that was running."""
    status = run.process.poll()
    by_name = {case.name: case for case in run.cases}
    events = run.new_events()
    is_stuck = time.monotonic() > run.last_event + setting.seconds_for_a_test
    for event in events:
        vars(by_name[event["name"]]).update(event)
    left, reason = unfinished(run.cases), None
    if is_stuck and status is None:
        reason = f"stopped after {setting.seconds_for_a_test:g} s"
    elif status is not None and (left or status not in (0, 1)):
        reason = f"pytest ended with status {status}"
    if reason:
        blamed = left[0] if left else run.cases[-1]
        blamed.outcome, blamed.reason = "failed", reason
    if events or reason:
        setting.save()
    return bool(reason) or status is not None
