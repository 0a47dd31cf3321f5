"""A program gives on a small GPU what it gives on a stock worker with an ample one."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from distributed import wait

from tests.harness import PRELOAD, Cluster, wait_until
from tests.jobs import tasks
from tests.jobs.programs import GPU, Program
from tests.jobs.workers import ARITHMETIC, environment, simulated, spilled_bytes

pytestmark = pytest.mark.cupy

SMALL = GPU * tasks.ARRAY_BYTES
TIMEOUT = 60


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pair")
    with simulated(SMALL) as small, simulated("4GiB") as ample, Cluster(directory) as c:
        with environment(directory, small):
            c.worker("--name", "ours", *PRELOAD, *ARITHMETIC)
        with environment(directory, ample):
            c.worker("--name", "stock", *ARITHMETIC)
        c.wait_for_plugins(2)
        yield c


class Side:
    """Runs steps on one worker. Only checksums and errors ever leave it."""

    def __init__(self, cluster, name, directory):
        self._client, self.address = cluster.client, cluster.scheduler.aliases[name]
        self._suffix = f"{name}-{directory.name}"
        self._log = directory / f"{name}.rows"
        self._futures, self._actors = {}, {}

    def runs(self):
        return Counter(map(int, self._log.read_text().split()))

    def outcome(self, number, step):
        if step.action == "forget":
            return self.forget(step.args)
        try:
            return self._run(number, step)
        except TimeoutError:
            raise
        except Exception as error:
            # The package may add notes, which are not part of the text.
            return "raised", type(error).__name__, str(error)

    def _run(self, number, step):
        row, on = (str(self._log), number), step.on
        if step.action == "actor":
            value = self._futures[on.number]
            future = self._submit(number, step, tasks.Keeper, *row, value, actor=True)
            self._actors[number] = future.result(TIMEOUT)
            return None
        if on is None or on.place == "key":
            function, value = tasks.run, on and self._futures[on.number]
        elif on.place == "global":
            function, value = tasks.run_on_global, on.number
        elif step.action == "call":
            reply = self._actors[on.number].run(*row, step.function, *step.args)
            return reply.result(TIMEOUT)
        else:
            function = tasks.run_on_actors_value
            # In bytes, since Dask would take the text of a key for a dependency.
            value = self._futures[on.number].key.encode()
        arguments = *row, step.function, value, *step.args
        future = self._submit(number, step, function, *arguments)
        if step.action == "key":
            wait(future, TIMEOUT)
            return future.result() if future.status == "error" else None
        try:
            return future.result(TIMEOUT)
        finally:
            # Until then a traceback holds the input, which therefore cannot spill.
            self._release([number], is_awaited=future.status == "error")

    def _submit(self, number, step, function, *args, **options):
        name = step.function.__name__ if step.function else "actor"
        key = f"{name}-{number}-{self._suffix}"
        self._futures[number] = self._client.submit(
            function, *args, key=key, workers=[self.address], **options
        )
        return self._futures[number]

    def _on_worker(self, function, *args):
        return self._client.run(function, *args, workers=[self.address])[self.address]

    def _release(self, numbers, is_awaited):
        futures = [self._futures.pop(number) for number in numbers]
        keys = [future.key for future in futures]
        if [self._actors.pop(number) for number in numbers if number in self._actors]:
            # An actor's proxy has a future of its own, which a release would leave.
            self._client.cancel(futures)
        for future in futures:
            future.release()
        if is_awaited:
            wait_until(lambda: self._on_worker(_has_dropped, keys), "a release")

    def forget(self, names):
        if found := [name.number for name in names if name.place == "global"]:
            self._on_worker(tasks.forget, found)
        numbers = [name.number for name in names if name.place != "global"]
        self._release(numbers, is_awaited=len(names) > 1)

    def clear(self):
        self._on_worker(lambda: tasks.GLOBALS.clear())
        self._release(list(self._futures), is_awaited=True)


def _has_dropped(keys, dask_worker):
    known = filter(None, map(dask_worker.state.tasks.get, keys))
    return all(task.state in ("released", "forgotten") for task in known)


@pytest.mark.parametrize("seed", range(3))
def test_the_results_and_the_runs_are_those_of_a_stock_worker(pair, tmp_path, seed):
    ours, stock = (Side(pair, name, tmp_path) for name in ["ours", "stock"])
    steps, before = Program(seed, 150).steps, spilled_bytes(pair.client, ours.address)
    with ExitStack() as stack:
        stack.callback(ours.clear)
        stack.callback(stock.clear)
        beside = stack.enter_context(ThreadPoolExecutor(1))
        for number, step in enumerate(steps):
            on_stock = beside.submit(stock.outcome, number, step)
            found, expected = ours.outcome(number, step), on_stock.result()
            has_raised = isinstance(expected, tuple) and expected[0] == "raised"
            assert has_raised == (step.function is tasks.fail), f"{step}: {expected}"
            assert found == expected, f"step {number}: {step}"
    once = {number: 1 for number, step in enumerate(steps) if step.action != "forget"}
    assert ours.runs() == stock.runs() == once
    assert spilled_bytes(pair.client, ours.address) - before > 3 * SMALL
