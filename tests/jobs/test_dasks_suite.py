"""Dask's own tests of CuPy's arrays, computed on two workers that spill everything.

Their graphs hold CuPy's arrays, so the client and the scheduler need a GPU too. They
are in a process of their own on the workers' machine, which runs those tests.
"""

import multiprocessing
import os
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from dask_gpusetup.testing._machine import MACHINE_VARIABLE
from tests.harness import PRELOAD, Cluster, Command, wait_until
from tests.jobs.workers import ARITHMETIC, environment

pytestmark = [pytest.mark.cupy, pytest.mark.slow, pytest.mark.timeout(900)]

#: How many tests of each file must pass synchronously. "others" is all other files.
#: On the simulator, those that need cuBLAS, cuRAND, cuSPARSE or Thrust do not.
LEAST_PASSED = {"core": 110, "linalg": 45, "routines": 35, "others": 110}
TIMEOUT = 800
WORKERS = 2
#: In the client's process: the cluster.
here = SimpleNamespace()


def start_client(directory):
    if MACHINE_VARIABLE in os.environ:
        from tests.jobs import host_arithmetic

        host_arithmetic.install()
    here.cluster = Cluster(directory)
    return here.cluster.address


def count_workers():
    return len(here.cluster.scheduler.running)


def run_part(part, wanted=None):
    """Run it synchronously or, given the tests that are ``wanted``, on the workers."""
    from tests.jobs.dasks_suite import FILES, run_suite

    names = FILES.keys() - LEAST_PASSED.keys() if part == "others" else [part]
    return run_suite(names, None if wanted is None else here.cluster, wanted)


def counts(dask_worker):
    store = dask_worker.data.statistics()
    return {
        "tasks": dask_worker.state.executed_count,
        "spills": store.spill_count,
        "unspills": store.unspill_count,
        "transfers": dask_worker.state.transfer_incoming_count_total,
    }


def work_done():
    return here.cluster.client.run(counts)


@pytest.fixture(scope="module")
def call(machine, tmp_path_factory):
    """Calls a function in the client's process."""
    directory = tmp_path_factory.mktemp("suite")
    env = {**machine.env, "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}
    with ExitStack() as stack:
        with environment(directory, env):
            pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))

            def call(function, *args):
                return pool.apply_async(function, args).get(TIMEOUT)

            argv = [sys.executable, "-m", "dask", "worker"]
            argv += [call(start_client, directory), "--host", "127.0.0.1"]
            argv += ["--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
            argv += ["--no-nanny", "--memory-limit", "0", "--nthreads", "1"]
            argv += [*PRELOAD, "--device-memory-limit", "1B"]
            argv += ["--workers-per-gpu", WORKERS]  # a host may have only one GPU
            if MACHINE_VARIABLE in os.environ:
                argv += ARITHMETIC
            workers = []
            for number in range(WORKERS):
                log = directory / f"worker-{number}.log"
                workers.append(Command(argv, log, cwd=directory))
                stack.callback(workers[-1].kill)

        def have_joined():
            for worker in workers:
                assert worker.process.poll() is None, worker.output
            return call(count_workers) == WORKERS

        wait_until(have_joined, "the workers")
        yield call


@pytest.mark.parametrize("part", LEAST_PASSED)
def test_what_passes_synchronously_passes_on_workers(call, part):
    before = call(work_done)
    expected, reasons = call(run_part, part)
    assert len(expected) >= LEAST_PASSED[part], reasons

    passed, reasons = call(run_part, part, expected)
    assert not reasons, "\n\n".join(map("\n".join, reasons.items()))
    assert passed == expected
    print(f"{len(passed)} tests of {part} passed in both runs.")

    after = call(work_done)
    assert after.keys() == before.keys(), "a worker has died"
    # The second run shows nothing unless each worker computed, spilled and fetched.
    for worker, found in after.items():
        for what, count in found.items():
            assert count - before[worker][what] > len(passed) // 4, what
