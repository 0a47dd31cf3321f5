"""Which series of measurements is a leak. Sizes are in thousandths of a percent."""

from itertools import accumulate

import pytest

from dask_gpusetup.pieces.health_check.growth import Growth

ROOM = 100_000


def flags(steps, growth=None, name="task"):
    """After each task, which keeps so many percent more: is it a leak?"""
    growth, found = growth or Growth(0.5), []
    for level in accumulate((round(s * 1000) for s in steps), initial=growth.level):
        growth.record(level, ROOM, {name: 1}, is_exact=True)
        found.append(growth.is_leak(ROOM))
    return found[1:]


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([90] + [0] * 50, id="a model"),
        pytest.param([15] * 6 + [0] * 50, id="six models"),
        pytest.param([30, 30, 30] + [0.2] * 12, id="models and workspaces"),
        pytest.param([6] * 10 + [0] * 50, id="a cache of ten"),
        pytest.param([16 * 0.8**n for n in range(60)], id="a cache that slows down"),
        pytest.param([70, -70] * 30, id="models in turn"),
    ],
)
def test_memory_that_is_only_kept_is_no_leak(steps):
    assert not any(flags(steps))


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([4] * 20, id="steady"),
        pytest.param([10] * 9, id="fast"),
        pytest.param([0.01] * 6000, id="slow"),
        pytest.param([60] + [1] * 30, id="beside a model"),
        pytest.param(([2] + [0] * 100) * 40 + [2], id="now and then"),
        pytest.param([9, -6] * 25, id="uneven"),
    ],
)
def test_a_leak_is_found_while_there_is_room(steps):
    assert sum(steps) <= 90
    assert flags(steps)[-1]


def test_a_large_cache_is_cleared_by_its_own_tasks_once_it_is_full():
    growth = Growth(0.5)
    assert flags([2] * 40, growth)[-1]
    assert all(flags([0] * 50, growth, name="other"))
    assert not flags([0] * 10, growth)[-1]
    assert not any(flags([1, 0, 1], growth))


@pytest.mark.parametrize("steps", [[30] * 3, [60]])
def test_a_leak_in_large_steps_is_found_when_its_task_runs_out(steps):
    growth = Growth(0.5)
    assert not any(flags(steps, growth))
    growth.ran_out("other")
    assert not growth.is_leak(ROOM)
    growth.ran_out("task")
    assert growth.is_leak(ROOM)


def test_a_task_that_runs_out_beside_settled_models_shows_no_leak():
    growth = Growth(0.5)
    flags([30, 30, 0], growth)
    growth.ran_out("task")
    assert not growth.is_leak(ROOM)
