"""Run the CuPy tests that Dask's wheel ships, on a cluster or without one."""

import gc
import inspect
import itertools
import os
from pathlib import Path
from unittest import mock

import dask.array.tests
import pytest
from dask.array.utils import assert_eq

from tests.harness import wait_until

FOLDER = Path(dask.array.tests.__file__).parent
#: By the end of their names: ``"core"`` is ``test_cupy_core.py``.
FILES = {path.stem.split("_", 2)[2]: path for path in FOLDER.glob("test_cupy_*.py")}


class _Outcomes:
    """A plugin for pytest, which leaves out all but the ``wanted`` tests, if given."""

    def __init__(self, wanted):
        self._wanted = wanted
        self.passed, self.failures = set(), {}

    def pytest_collection_modifyitems(self, items):
        if self._wanted is not None:
            items[:] = [item for item in items if item.nodeid in self._wanted]

    def pytest_collectreport(self, report):
        if report.failed:
            self.failures[report.nodeid] = report.longreprtext

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            self.failures[report.nodeid] = report.longreprtext
        elif report.when == "call":
            self.passed.add(report.nodeid)


class _EmptyCluster:
    """A plugin for pytest, which starts each test on a cluster that holds nothing.

    Dask's tests give one name to different arrays, as in ``from_array(x, name="A")``.
    Any cluster would answer for such a key with what is left of an earlier test.
    """

    def __init__(self, cluster):
        self._cluster = cluster

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self):
        client, polls = self._cluster.client, itertools.count(1)

        def is_empty():
            if client.futures and next(polls) % 5 == 0:  # a cycle may hold them
                gc.collect()
            return not client.futures and client.run_on_scheduler(_forget_unused)

        wait_until(is_empty, "the release of an earlier test's keys", 30)


def _forget_unused(dask_scheduler):
    """Dask keeps for ever any task of a graph that the graph's results do not need."""
    tasks = dask_scheduler.tasks
    if all(task.state == "released" for task in tasks.values()):
        last = {key: "forgotten" for key, task in tasks.items() if not task.dependents}
        dask_scheduler.transitions(last, "next-test")
    return not tasks


def run_suite(names, cluster=None, wanted=None):
    """Return the names of the tests that passed, and by name why the others did not.

    Without a ``cluster``, they compute on the synchronous scheduler.
    """
    # `assert_eq` would compute on the synchronous scheduler, whatever is configured.
    parameters = inspect.signature(assert_eq).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    assert "scheduler" in defaults
    defaults = tuple({**defaults, "scheduler": None}.values())

    arguments = ["-c", os.devnull, "--rootdir", FOLDER, "-p", "no:cacheprovider"]
    arguments += ["-qq", "-W", "ignore", "--continue-on-collection-errors"]
    arguments += ["--no-summary", "--assert=plain", "--tb=native"]  # the cheapest
    arguments += [FILES[name] for name in sorted(names)]
    outcomes, original = _Outcomes(wanted), assert_eq.__defaults__
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    plugins = [outcomes, _EmptyCluster(cluster)] if cluster else [outcomes]
    scheduler = cluster.client if cluster else "sync"
    assert_eq.__defaults__ = defaults
    try:
        with (
            mock.patch.dict(os.environ, variables),
            dask.config.set(scheduler=scheduler),
        ):
            pytest.main(list(map(str, arguments)), plugins=plugins)
    finally:
        assert_eq.__defaults__ = original
    return outcomes.passed - set(outcomes.failures), outcomes.failures
