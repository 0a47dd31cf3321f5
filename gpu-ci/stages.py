"""The order of a run: what says the most about real GPUs comes first."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scripts import run_benchmark
from suite import collect, run_tests

#: The benchmarks that measure the GPU, and the part of the time limit by which each
#: ends. The others measure the host.
GPU_BENCHMARKS = {"spilling": 0.75, "overlap": 0.85, "peers": 0.9}
# What a test that shares the GPU may take, with its workers and their contexts.
_MEMORY_FOR_A_TEST = 8 * 2**30
_CORES_FOR_A_TEST = 2
_SECONDS_FOR_A_TEST = 1000
# Modules that use arrays, but whose subject is something else, or which take minutes.
_LATER = "rmm|recipes/|dasks_suite"


@dataclass
class Setting:
    """What every step of a run needs."""

    python: Path
    root: Path
    env: dict[str, str]
    output: Path
    quick: bool
    #: The time limit of the whole run, and the ``time.monotonic()`` of its start.
    seconds: float
    began: float
    #: Writes the report again.
    save: Callable[[], None]

    @property
    def seconds_for_a_test(self):
        return min(_SECONDS_FOR_A_TEST, self.seconds / 3)


def side_by_side(gpus):
    """How many tests fit at once. Most of them use the first GPU, whichever it is."""
    memory = min(gpu["total_memory"] for gpu in gpus) // _MEMORY_FOR_A_TEST
    return max(1, min(memory, len(os.sched_getaffinity(0)) // _CORES_FOR_A_TEST))


def _is_driver_fact(case):
    # The rules of visibility are many and make no context, so they can share the GPU.
    return case.module.endswith("/test_driver.py") and "visibility" not in case.name


def _uses_arrays(case):
    words = " ".join([case.name, *case.marks])
    return bool(re.search("cupy|torch", words)) and not re.search(_LATER, case.module)


def with_arrays(cases):
    """The tests of CuPy and PyTorch. Whole jobs say the most, and so come first."""
    found = filter(_uses_arrays, cases)
    return sorted(found, key=lambda case: not case.module.startswith("tests/jobs/"))


def run_stages(setting, results, expression):
    def stage(title, share=1):
        """When it must end. The first stages leave time for those that follow."""
        print(f"{time.monotonic() - setting.began:4.0f} s: {title}", flush=True)
        results.running = title
        setting.save()
        return setting.began + share * setting.seconds

    cases = results.cases = collect(setting, expression, stage("finding the tests"))
    facts = list(filter(_is_driver_fact, cases))
    alone = [case for case in cases if case.alone or _is_driver_fact(case)]
    sharing = [case for case in cases if case not in alone]
    benchmarks, jobs = dict(results.benchmarks), side_by_side(results.gpus)

    run_tests(setting, facts, stage("the driver's facts", 0.35))
    until = stage(f"CuPy and PyTorch, up to {jobs} at once", 0.65)
    run_tests(setting, with_arrays(sharing), until, jobs)
    run_tests(setting, with_arrays(alone), until)
    for name, share in GPU_BENCHMARKS.items():
        if early := benchmarks.pop(name, None):
            run_benchmark(setting, early, stage(f"benchmark {name}", share))
    run_tests(setting, sharing, stage(f"other tests, {jobs} at once"), jobs)
    run_tests(setting, alone, stage("tests that need the whole GPU"))
    for name, benchmark in benchmarks.items():
        run_benchmark(setting, benchmark, stage(f"benchmark {name}"))
