import pytest

from dask_gpusetup.scheduling.groups.backoff import ATTEMPTS, Backoff
from dask_gpusetup.scheduling.groups.sizing import GroupState, targets
from dask_gpusetup.scheduling.plugin.demand import at_once
from dask_gpusetup.scheduling.plugin.messages import TaskCount

GPU = GroupState(0, 4, has_gpu=True, resources=3)
CPU = GroupState(0, 4)
TURNS = GPU._replace(turns_on=frozenset("abcd"), slots=4)


@pytest.mark.parametrize(
    ("tasks", "groups", "expected"),
    [
        ([], [GPU, CPU._replace(least=1)], [0, 1]),
        ([TaskCount((1, 0), 3)], [GPU, CPU], [3, 0]),
        ([TaskCount((1, 0), 99)], [GPU, CPU], [4, 0]),
        # Threads: nine tasks keep three workers of four threads busy.
        ([TaskCount((1, 4), 9)], [GPU, CPU], [0, 3]),
        # Unrestricted work waits for CPU workers, however much there is.
        ([TaskCount((1, 4), 999)], [GPU, CPU], [0, 4]),
        ([TaskCount((1,), 999, has_cpu_worker=True)], [GPU], [0]),
        ([TaskCount((1, 4), 2)], [GPU, CPU._replace(most=0)], [2, 0]),
        # One task starts one worker, however many groups could serve it.
        ([TaskCount((1, 1), 1)], [GPU, GPU], [1, 0]),
        ([TaskCount((1, 1), 6)], [GPU, GPU], [4, 2]),
        ([TaskCount((1, 1), 1)], [GPU, GPU._replace(running=1, busy=1)], [0, 1]),
        ([TaskCount((1, 1), 2)], [GPU, GPU._replace(least=2)], [0, 2]),
        # Tasks that only the first group can run get it first.
        ([TaskCount((1, 1), 3), TaskCount((1, 0), 4)], [GPU, GPU], [4, 3]),
        ([TaskCount((1, 1), 1)], [CPU._replace(resources=1), CPU], [0, 1]),
        ([TaskCount((1, 1), 1)], [GPU._replace(gpus=4), GPU], [0, 1]),
        # Groups that take turns do not fight over tasks that either could run.
        ([TaskCount((1, 1), 6)], [TURNS, TURNS], [4, 0]),
        ([TaskCount((1, 1), 6)], [TURNS, TURNS._replace(running=1)], [0, 4]),
        ([TaskCount((1, 1), 3)], [TURNS._replace(most=1), TURNS], [1, 2]),
        # A third and two thirds of a worker are one worker.
        ([TaskCount((3,), 1), TaskCount((6,), 4)], [CPU], [1]),
        ([TaskCount((1,), 1, stuck=True)], [GPU._replace(running=2)], [3]),
    ],
)
def test_targets(tasks, groups, expected):
    assert targets(tasks, groups) == expected


@pytest.mark.parametrize(
    ("ask", "expected"),
    [
        ({}, 4),
        ({"GPU": 1}, 1),
        ({"GPU": 0.1}, 4),
        ({"GPU": 0}, 4),
        ({"gpu": 0}, 0),
        ({"GPU": 0.25, "MEMORY": 3}, 3),
        ({"MEMORY": 11}, 0),
    ],
)
def test_tasks_at_once(ask, expected):
    assert at_once(tuple(ask.items()), {"GPU": 1, "MEMORY": 10}, 4) == expected


def test_backoff_doubles_its_pause_and_then_gives_up():
    backoff, now, pauses = Backoff(), 0, []
    assert backoff.allowed(5, 0, now) == 5
    for _ in range(5):  # started together, so one failure
        backoff.failed(OSError(), started_at=-1, now=now)
    for _ in range(ATTEMPTS - 1):
        pauses.append(next(t for t in range(99) if backoff.allowed(5, 0, now + t)))
        now += pauses[-1]
        assert (backoff.allowed(5, 0, now), backoff.allowed(5, 1, now)) == (1, 0)
        backoff.failed(OSError(), started_at=now, now=now)
    assert pauses == [2, 4, 8]
    assert not backoff.allowed(5, 0, now + 1e6)

    backoff.worked(started_at=-1)
    assert backoff.error
    backoff.worked(started_at=now)
    assert (backoff.error, backoff.allowed(5, 0, now)) == (None, 5)
