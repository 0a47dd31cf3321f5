"""Run pytest, and write a line of JSON for each test as soon as it has a result.

Usage: record.py FOLDER [PYTEST ARGUMENT...]. Lines go to FOLDER/events. If there is a
FOLDER/wanted, only the tests that it lists are run; otherwise all are only described.
"""

import inspect
import json
import re
import sys
from pathlib import Path

import pytest

# A test that watches or fills the GPU has to ask what is free, or to take a fraction.
_WHOLE_GPU = re.compile(
    r"free_memory|MemGetInfo|memGetInfo|mem_get_info|MemoryInfo"
    r"|(RMMPool\(|pool.size\W+)[01]\."
)


def needs_whole_gpu(function, seen):
    """Whether a test's source says so, or that of the tests' helpers which it names."""
    if function in seen:
        return False
    seen.add(function)
    source = inspect.getsource(function)
    named = map(function.__globals__.get, set(re.findall(r"\w+", source)))
    helpers = [
        helper
        for value in named
        for helper in (value.values() if type(value) is dict else [value])
        if inspect.isfunction(helper) and helper.__module__.startswith("tests.")
    ]
    found = _WHOLE_GPU.search(source)
    return bool(found) or any(needs_whole_gpu(helper, seen) for helper in helpers)


class Recorder:
    def __init__(self, folder):
        self._events = folder / "events"
        wanted = folder / "wanted"
        self._wanted = json.loads(wanted.read_text()) if wanted.exists() else None
        self._reports = []

    def _write(self, name, **fields):
        with self._events.open("a") as file:
            print(json.dumps({"name": name, **fields}), file=file)

    # The run has time limits of its own, so pytest-timeout is off, or not installed.
    def pytest_addoption(self, parser):
        parser.addini("timeout", "ignored")

    def pytest_configure(self, config):
        config.addinivalue_line("markers", "timeout: ignored")

    def pytest_collectreport(self, report):
        if report.passed or self._wanted is not None:
            return
        last = report.longreprtext.strip().splitlines()[-1].removeprefix("E").strip()
        absent = re.match(r"ModuleNotFoundError: No module named '(\w+)'", last)
        if absent and absent[1] not in ("tests", "dask_gpusetup"):
            reason = f"its module needs {absent[1]}, which is not installed"
            self._write(report.nodeid, outcome="skipped", reason=reason)
        elif report.skipped:
            self._write(report.nodeid, **_result([report]))
        else:
            self._write(report.nodeid, **_result([report]) | {"reason": last})

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        if self._wanted is not None:
            items[:] = [item for item in items if item.nodeid in self._wanted]
            return
        for item in items:
            self._write(
                item.nodeid,
                marks=[mark.name for mark in item.iter_markers()],
                alone=needs_whole_gpu(inspect.unwrap(item.function), set()),
            )

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)
        if report.when == "teardown":
            self._write(report.nodeid, **_result(self._reports))
            self._reports = []


def _result(reports):
    """The outcome of a test, from those of its set-up, call and teardown."""
    report = max(reports, key=lambda report: (report.failed, report.skipped))
    reason = details = ""
    if isinstance(report.longrepr, tuple):
        reason = report.longrepr[2].removeprefix("Skipped: ")
    elif report.longrepr:
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = crash.message if crash else report.longreprtext
        if reason.partition("\n")[0] == "AssertionError":
            # pytest does not explain an assertion in another process, so quote it.
            quoted = re.findall(r"(?m)^E +(assert .*)", report.longreprtext)
            reason = ": ".join(["AssertionError", *quoted[-1:]])
        details = "\n".join([report.longreprtext, report.capstdout, report.capstderr])
    return {
        "outcome": report.outcome,
        "reason": reason.strip().partition("\n")[0],
        "details": details,
        "seconds": sum(getattr(report, "duration", 0) for report in reports),
    }


if __name__ == "__main__":
    recorder = Recorder(Path(sys.argv[1]))
    sys.exit(pytest.main(["-p", "no:timeout", *sys.argv[2:]], plugins=[recorder]))
