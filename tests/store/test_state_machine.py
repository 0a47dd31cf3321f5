"""The store against a plain dict, under random operations and faults.

The test's thread plays the event loop, so moves run in the store's own threads. More
threads read, send and spill, and copies can be held up in flight, or fail there.
"""

import os
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.runtime.allocators import release_caches
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.eviction import UnknownSchedule
from dask_gpusetup.spill.faults import is_out_of_memory
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import wait_until
from tests.store.arrays import Cached, Labelled, gpu_of, numba_array, pattern, to_host
from tests.store.in_flight import copies_in_flight
from tests.store.simulated import (
    GPU_MEMORY,
    disk_store,
    failing_disk,
    logged,
    on_gpu,
    sent,
)

SIZE = 72 * 1024
LOCK = threading.Lock()
KEYS = st.sampled_from(["a", "b", "c", "d", ("e", 0), ("e", 1), 7])
KINDS = {
    "array": lambda n: numba_array(n, SIZE),
    "large": lambda n: numba_array(n, 4 * SIZE),
    "host": lambda n: pattern(n, SIZE),
    "cached": lambda n: Cached.filled(n, SIZE),
    "repeats": lambda n: [numba_array(n, SIZE)] * 3,
    "mixed": lambda n: [pattern(n, SIZE), [n, numba_array(n + 1, SIZE)]],
    "spread": lambda n: [numba_on(n), numba_on(n + 1)],
    "labelled": lambda n: Labelled(str(n), numba_array(n, SIZE)),
    "unpicklable": lambda n: [LOCK, numba_array(n, SIZE)],
}


def contents(value):
    """What a value is, as data that can be compared."""
    if isinstance(value, list):
        return [contents(item) for item in value]
    if isinstance(value, Labelled):
        return value.label, contents(value.array)
    if isinstance(value, np.ndarray) or hasattr(value, "__cuda_array_interface__"):
        gpu = None if isinstance(value, np.ndarray) else gpu_of(value)
        return type(value).__name__, hash(to_host(value).tobytes()), gpu
    return value


def limits(nbytes):
    return [Limit(nbytes) for _ in driver.own_ordinals()]


def any_gpu(n):
    return n % len(driver.own_ordinals())


def numba_on(n):
    with driver.current_context(any_gpu(n)):
        return numba_array(n, SIZE)


def has_lock(*contents):
    return any(isinstance(each, list) and each[0] is LOCK for each in contents)


class OneTask(UnknownSchedule):
    inputs = frozenset()

    def running(self):
        return self.inputs

    def in_use(self, key):
        return key in self.inputs

    @contextmanager
    def reading(self, key):
        self.inputs = frozenset([key])
        try:
            yield
        finally:
            self.inputs = frozenset()


class StoreAgainstDict(RuleBasedStateMachine):
    immutable = False

    def __init__(self):
        super().__init__()
        self.cleanup, self.disk_fault = ExitStack(), ExitStack()
        self.host, self.directory = self.cleanup.enter_context(disk_store(2 * SIZE))
        self.options = {"immutable": self.immutable, "pinned_limit": 3 * SIZE}
        self.flight = self.cleanup.enter_context(copies_in_flight())
        self.threads = self.cleanup.enter_context(ThreadPoolExecutor(64))
        self.pending = []
        self.task = OneTask()
        self.start(2 * SIZE)
        self.model = {}
        #: The same object for keys that share their memory.
        self.origin = {}
        #: All that each key has been. A thread that races a change may read any of it.
        self.history = defaultdict(list)

    def start(self, limit):
        self.store = DeviceStore(self.host, limits(limit), **self.options)
        self.store.serve(self.task)
        self.cleanup.callback(self.store.stop_serving)

    @contextmanager
    def waiting(self):
        """For a step that needs moves to end. Others may still be under way."""
        self.flight.resume()
        with self.flight.sparing_this_thread():
            yield

    def in_thread(self, function, *args):
        self.pending.append(self.threads.submit(function, *args))

    def settle(self):
        """End all moves. Nothing tells the store of a change made outside a task."""
        self.flight.resume()
        while self.pending:
            self.pending.pop().result(120)
        lanes = self.store.tier.background._lanes
        for name in ("spill", "prefetch", "spill", "disk", "free"):
            if name in lanes:
                lanes[name].submit(int).result(120)

    def held(self, data):
        return data.draw(st.sampled_from(list(self.model)))

    def put(self, key, value):
        self.model[key] = contents(value)
        self.history[key].append(self.model[key])
        self.store[key] = value

    @rule(key=KEYS, kind=st.sampled_from(list(KINDS)), n=st.integers(0, 999))
    def store_new(self, key, kind, n):
        # `Cached` knows nothing of GPUs, and would hand out another one's memory.
        with driver.current_context(0 if kind == "cached" else any_gpu(n)):
            value = KINDS[kind](n)
        self.put(key, value)
        self.origin[key] = object()

    @precondition(lambda self: self.model)
    @rule(data=st.data(), key=KEYS, start=st.integers(0, 99), step=st.integers(1, 3))
    def store_a_view_or_the_same(self, data, key, start, step):
        # As a task does: a source that spilled meanwhile would return as a copy.
        with self.task.reading(source := self.held(data)):
            with self.waiting():
                value = self.store[source]
            self.origin[key] = self.origin[source]
            if hasattr(value, "gpu_data") and start and value.size > 200:
                value = value[start : value.size // 2 : step]
            self.put(key, value)

    @rule(key=KEYS)
    def read(self, key):
        if key in self.model:
            with self.waiting():
                assert contents(self.store[key]) == self.model[key]
        else:
            with pytest.raises(KeyError):
                self.store[key]

    @precondition(lambda self: self.model)
    @rule(data=st.data(), free=st.integers(0, 2))
    def read_on_a_full_gpu(self, data, free):
        key = self.held(data)
        self.settle()
        release_caches()
        try:
            neighbour = copies.allocate_device(driver.free_memory() - free * SIZE)
        except MemoryError:  # a move in the background has allocated just now
            return
        try:
            with self.waiting():
                assert contents(self.store[key]) == self.model[key]
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        finally:
            del neighbour

    @precondition(lambda self: self.model and not Labelled.broken)
    @rule(data=st.data())
    def send(self, data):
        key = self.held(data)
        if has_lock(self.model[key]):
            return
        with self.waiting():
            assert contents(sent(self.store, key)) == self.model[key]

    @precondition(lambda self: self.model and not Labelled.broken)
    @rule(data=st.data(), how=st.sampled_from(["read", "send", "spill"]))
    def race(self, data, how):
        key, store = self.held(data), self.store
        if how == "spill":
            self.in_thread(store.spill_on_demand, SIZE)
        elif store.is_device_value(key) and not has_lock(self.model[key]):
            self.in_thread(self.look, store, key, how)

    def look(self, store, key, how):
        failures = self.flight.failures
        try:
            value = store[key] if how == "read" else sent(store, key)
        except KeyError:
            return
        except Exception as error:
            is_expected = self.flight.failures > failures or "broken" in repr(error)
            if is_expected or has_lock(*self.history[key]):
                return
            raise
        assert contents(value) in self.history[key]

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def prefetch(self, data):
        upcoming = self.store.device_keys([self.held(data), self.held(data)])
        result = {self.store.tier.accounts[-1]: SIZE}
        task = self.store.tasks.start("task", [], result, upcoming)
        self.in_thread(task.begin)
        task.close()
        self.store.tasks.expect_result("task", None)

    @precondition(lambda self: self.model and not self.immutable)
    @rule(data=st.data(), n=st.integers(0, 999))
    def change_in_place(self, data, n):
        key = self.held(data)
        if self.model[key][0] != "Cached":  # others may be views of each other
            return
        self.settle()
        with self.task.reading(key), self.waiting():
            block = self.store[key]
            block.fill(n)
        for other in self.model:
            if other == key or self.origin.get(other) is self.origin[key]:
                self.model[other] = contents(block)
                self.history[other].append(self.model[other])

    @rule(state=st.sampled_from(["held", "failing", "sound"]))
    def disturb_copies(self, state):
        if state == "held":
            self.flight.hold()
        else:
            self.flight.fault = MemoryError("injected") if state == "failing" else None
            self.flight.resume()

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def delete(self, data):
        key = self.held(data)
        del self.store[key], self.model[key]

    @rule(how=st.sampled_from(["on demand", "evict", "maintain"]), n=st.integers(0, 1))
    def make_room(self, how, n):
        if how == "on demand":
            with self.waiting():
                self.store.spill_on_demand(SIZE, any_gpu(n))
        elif how == "evict":
            self.store.evict()
        else:
            self.store.maintain()

    @rule(limit=st.sampled_from([None, 0, SIZE, 5 * SIZE]))
    def replace_the_policy(self, limit):
        done = []
        self.settle()
        self.store.on_retired = lambda: done.append(True)
        self.store.retire()
        if done:
            assert set(self.host) == set(self.model)
            self.start(limit)
        else:
            self.store.resume(limits(limit), **self.options)

    @rule(failing=st.booleans())
    def break_the_disk(self, failing):
        self.disk_fault.close()
        if failing:
            self.disk_fault.enter_context(failing_disk())

    @rule(broken=st.booleans())
    def break_a_serializer(self, broken):
        Labelled.broken = broken

    @invariant()
    def has_the_same_keys(self):
        assert set(self.store) == set(self.model)
        assert len(self.store) == len(self.model)

    def teardown(self):
        with self.cleanup, self.disk_fault:
            Labelled.broken, self.flight.fault = False, None
            self.settle()
            assert {key: contents(self.store[key]) for key in self.store} == self.model
            self.store.clear()
            wait_until(self.is_empty, "the last moves")

    def is_empty(self):
        now = self.store.statistics()
        sizes = now.device_bytes, now.host_bytes, now.disk_bytes, self.host.offset
        sizes += tuple(gpu.device_bytes for gpu in now.by_device)
        files = os.listdir(self.directory), *self.host.spilled_total
        return not any([*sizes, *files, len(self.host)])


@pytest.mark.parametrize("immutable", [False, True])
@pytest.mark.parametrize("examples", [30, pytest.param(200, marks=pytest.mark.slow)])
@on_gpu
def test_the_store_is_a_dict(immutable, examples):
    run_machine(immutable, examples)


@pytest.mark.parametrize("examples", [20, pytest.param(100, marks=pytest.mark.slow)])
def test_the_store_is_a_dict_on_two_gpus(simulate_gpus, examples):
    def main():
        driver.set_own_count(2)
        run_machine(False, examples)

    simulate_gpus([SimulatedGPU(GPU_MEMORY)] * 2).run(main, timeout=600)


def run_machine(immutable, examples):
    machine = type("Machine", (StoreAgainstDict,), {"immutable": immutable})
    options = settings(
        max_examples=examples,
        stateful_step_count=40,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # With threads, shrinking only hides the failure.
        suppress_health_check=list(HealthCheck),
    )
    with logged():
        run_state_machine_as_test(seed(examples)(machine), settings=options)
