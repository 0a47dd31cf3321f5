"""Seeded runs of scale, adapt, kill, retire, restart and submit, in any order.

A seed fixes the steps, but not how they meet the groups' own decisions. To run other
seeds than these, set ``GROUP_SEEDS=100:200`` and select ``-m slow``.
"""

import os
import random
import signal
import time
from contextlib import suppress
from typing import NamedTuple

import pytest
from distributed import Future, Reschedule, SchedulerPlugin, get_worker, worker_client
from distributed.core import Status

from dask_gpusetup import GPUSetup, WorkerGroup, worker_groups
from dask_gpusetup.scheduling.groups import backoff
from tests.groups.work import QUICKLY, jobs
from tests.harness import wait_until

RESOURCES = {
    "cpu": {},
    "gpu": {"GPU": 1, "SPARE": 1, "FAST": 1},
    "big": {"MEMORY": 70e9, "FAST": 1},
}
REQUESTS = [{}, {"GPU": 1}, {"GPU": 0.5}, {"MEMORY": 40e9}, {"FAST": 1}]
WEIGHTS = {
    **{"submit": 6, "hold": 3, "nest": 2, "scatter": 1, "release": 1, "open_gate": 1},
    **{"scale": 4, "adapt": 4, "kill": 2, "retire": 1, "restart": 1},
    **{"pause": 5, "settle": 1},
}
MORE_SEEDS = range(*map(int, os.environ.get("GROUP_SEEDS", "3:7").split(":")))


def _wait(condition):
    # A worker that is a thread cannot be killed, so its task has to give way.
    while not condition():
        if get_worker().status in (Status.closing, Status.closed):
            raise Reschedule
        time.sleep(0.02)


def _add(*numbers, gate=None):
    _wait(lambda: gate is None or gate.exists())
    return sum(numbers)


def _nest(number, gate):
    _wait(gate.exists)
    with worker_client() as client:
        # A worker begins no restricted task while the first in line lacks a resource.
        # So the child must come before the tasks that wait for this one's GPU.
        child = client.submit(
            _add, number, resources={"SPARE": 1}, priority=1, pure=False
        )
        _wait(child.done)
        return child.result()


class Expected(NamedTuple):
    future: Future
    value: int
    #: What the task asks for, and what all tasks before it do.
    requests: list


class Losses(SchedulerPlugin):
    """Records each worker that took a result or a task with it."""

    def __init__(self):
        self.results, self.tasks = {}, {}

    def log_event(self, topic, msg):
        if topic == "all" and msg.get("action") == "remove-worker":
            if lost := {*msg["lost-computed-tasks"], *msg["lost-scattered-tasks"]}:
                self.results[msg["worker"]] = lost
            if msg["processing-tasks"]:
                self.tasks[msg["worker"]] = msg["stimulus_id"], msg["processing-tasks"]


class Machine:
    def __init__(self, cluster, client, setup, seed, directory):
        self.cluster, self.client, self.scheduler = cluster, client, cluster.scheduler
        self.random, self.directory = random.Random(seed), directory
        self.groups = worker_groups(cluster)
        for name, resources in RESOURCES.items():
            self.groups.add(WorkerGroup(name, setup, 0, resources, {"nthreads": 2}))
        self.limits = dict.fromkeys(RESOURCES, (0, 0))
        #: Since each group was last scaled. Killing new workers looks like failure.
        self.kills = dict.fromkeys(RESOURCES, 0)
        self.expected, self.scattered = [], {}
        self.killed, self.killed_in, self.retired = set(), set(), set()
        self.gates = 0
        self.losses = Losses()
        self.scheduler.add_plugin(self.losses)
        self.scheduler.allowed_failures = 1000

    @property
    def gate(self):
        return self.directory / f"gate-{self.gates}"

    def run(self, steps):
        try:
            self._run(steps)
        finally:  # Shown if the test fails.
            print(self.groups, *self.scheduler.workers.values(), sep="\n")
            for task in list(self.scheduler.tasks.values()):
                print(task, task.processing_on, task.who_wants, task.waiters)

    def _run(self, steps):
        for step in self.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=steps):
            print(step, self.limits, [len(g.workers) for g in self.groups.values()])
            getattr(self, step)()
        self.settle()
        for name in RESOURCES:
            self._limit(name, 0, 1).adapt(0, 1, **QUICKLY)
        self.settle()
        wait_until(self._has_let_go, "all jobs to end")
        assert not self.scheduler.workers

    def _has_let_go(self):
        # Cancel by key: the scheduler's graphs, in this process, hold futures too.
        self.client.cancel(
            [Future(key, self.client) for key in self.client.futures.copy()]
        )
        return not any(map(jobs, self.groups.values()))

    def submit(self, **options):
        number, request = self.random.randrange(1000), self.random.choice(REQUESTS)
        count = min(self.random.randrange(3), len(self.expected))
        inputs = self.random.sample(self.expected, count)
        futures = [each.future for each in inputs]
        future = self.client.submit(
            _add, number, *futures, resources=request, pure=False, **options
        )
        value = number + sum(each.value for each in inputs)
        requests = [request, *(r for each in inputs for r in each.requests)]
        self.expected.append(Expected(future, value, requests))

    def hold(self):
        self.submit(gate=self.gate)

    def nest(self):
        number, request = self.random.randrange(1000), {"GPU": 1}
        future = self.client.submit(
            _nest, number, self.gate, resources=request, pure=False
        )
        self.expected.append(Expected(future, number, [request]))

    def scatter(self):
        number = self.random.randrange(1000)
        if self.scheduler.running:
            # Dask's scatter fails if its choice of worker is retired meanwhile.
            with suppress(OSError, TimeoutError, KeyError):
                future = self.client.scatter(number, hash=False, timeout=1)
                self.scattered[future] = number

    def release(self):
        self.expected = [each for each in self.expected if self.random.random() < 0.5]

    def open_gate(self):
        self.gate.touch()
        self.gates += 1

    def pause(self):
        time.sleep(self.random.choice([0.02, 0.1, 0.6]))

    def _limit(self, name, least, most):
        self.limits[name], self.kills[name] = (least, most), 0
        return self.groups[name]

    def scale(self):
        name, n = self.random.choice(list(RESOURCES)), self.random.randrange(3)
        self._limit(name, n, n).scale(n)

    def adapt(self):
        name, least = self.random.choice(list(RESOURCES)), self.random.choice([0, 0, 1])
        most = self.random.randint(1, 2)
        self._limit(name, least, most).adapt(least, most, **QUICKLY)

    def _some_worker(self):
        workers = sorted(self.scheduler.workers.copy().values(), key=lambda w: w.name)
        at = self.random.random()
        return workers[int(at * len(workers))] if workers else None

    def kill(self):
        if not (worker := self._some_worker()):
            return
        name = worker.name.partition("-")[0]
        job = self.groups[name]._scaler.launcher.jobs.get(worker.name)
        if job is None or self.kills[name] == backoff.ATTEMPTS - 2:
            return
        self.kills[name] += 1
        self.killed_in.add(name)
        self.killed.add(worker.address)
        if worker.nanny:
            with suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGKILL)
        else:
            self.cluster.loop.add_callback(job.batched_stream.abort)
            self.cluster.loop.add_callback(job.close)
        wait_until(lambda: worker.status is Status.closed, "the worker to be missed")

    def retire(self):
        if worker := self._some_worker():
            self.retired.add(worker.address)
            self.client.retire_workers([worker.address])

    def restart(self):
        self.expected, self.scattered = [], {}
        # Dask cancels all that is submitted until the client has heard of the restart.
        marker = self.client.submit(abs, 0, workers=["nobody"], pure=False)
        wait_until(lambda: marker.key in self.scheduler.tasks)
        self.client.restart(timeout=90)
        wait_until(marker.cancelled)
        self.client.nthreads()

    def _can_run(self, request):
        return any(
            most and request.keys() <= RESOURCES[name].keys()
            for name, (_, most) in self.limits.items()
        )

    def settle(self):
        """Check all that must come true if nothing else happens."""
        self.open_gate()
        for future, value, requests in self.expected:
            if all(map(self._can_run, requests)):
                assert future.result(timeout=90) == value
        for name, (least, _) in self.limits.items():
            group = self.groups[name]
            wait_until(lambda g=group, n=least: len(g.workers) >= n, f"{name} to grow")
            assert name in self.killed_in or group.error is None
        assert self.losses.results.keys() <= self.killed, self.losses.results
        assert self.losses.tasks.keys() <= self.killed | self.retired, self.losses.tasks
        lost = set().union(*self.losses.results.values())
        for future, value in self.scattered.items():
            assert future.key in lost or future.result() == value


@pytest.fixture
def run(threads, client, warned, monkeypatch, tmp_path):
    monkeypatch.setattr(backoff, "_FIRST_PAUSE_SECONDS", 0.05)
    return lambda seed, steps, setup=None: Machine(
        threads, client, setup, seed, tmp_path
    ).run(steps)


@pytest.mark.parametrize("seed", range(3))
def test_short_runs(run, seed):
    run(seed, steps=30)


@pytest.mark.slow
@pytest.mark.parametrize("seed", MORE_SEEDS)
def test_long_runs(run, seed):
    run(seed, steps=70)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", MORE_SEEDS[::4])
def test_runs_with_nannies(run, seed):
    run(seed, steps=40, setup=GPUSetup.from_profile("cpu"))
