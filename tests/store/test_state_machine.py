"""The store against a plain dict, under random operations and faults."""

import os
import threading
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.faults import is_out_of_memory
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.spill.registry import release_caches
from tests.store.arrays import Cached, Labelled, numba_array, pattern, to_host
from tests.store.simulated import disk_store, failing_disk, logged, on_gpu, sent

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
        return type(value).__name__, hash(to_host(value).tobytes())
    return value


class StoreAgainstDict(RuleBasedStateMachine):
    immutable = False

    def __init__(self):
        super().__init__()
        self.cleanup, self.disk_fault = ExitStack(), ExitStack()
        self.host, self.directory = self.cleanup.enter_context(disk_store(2 * SIZE))
        self.options = {"immutable": self.immutable, "pinned_limit": 3 * SIZE}
        self.store = DeviceStore(self.host, Limit(2 * SIZE), **self.options)
        self.model = {}

    def held(self, data):
        return data.draw(st.sampled_from(list(self.model)))

    def put(self, key, value):
        self.model[key] = contents(value)
        self.store[key] = value

    @rule(key=KEYS, kind=st.sampled_from(list(KINDS)), n=st.integers(0, 999))
    def store_new(self, key, kind, n):
        self.put(key, KINDS[kind](n))

    @precondition(lambda self: self.model)
    @rule(data=st.data(), key=KEYS, start=st.integers(0, 99), step=st.integers(1, 3))
    def store_a_view_or_the_same(self, data, key, start, step):
        value = self.store[self.held(data)]
        if hasattr(value, "gpu_data") and start and value.size > 200:
            value = value[start : value.size // 2 : step]
        self.put(key, value)

    @rule(key=KEYS)
    def read(self, key):
        if key in self.model:
            assert contents(self.store[key]) == self.model[key]
        else:
            with pytest.raises(KeyError):
                self.store[key]

    @precondition(lambda self: self.model)
    @rule(data=st.data(), free=st.integers(0, 2))
    def read_on_a_full_gpu(self, data, free):
        key = self.held(data)
        release_caches()
        neighbour = copies.allocate_device(driver.free_memory() - free * SIZE)
        try:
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
        if isinstance(self.model[key], list) and self.model[key][0] is LOCK:
            return
        assert contents(sent(self.store, key)) == self.model[key]

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def delete(self, data):
        key = self.held(data)
        del self.store[key], self.model[key]

    @rule(how=st.sampled_from(["on demand", "evict", "maintain"]))
    def make_room(self, how):
        if how == "on demand":
            self.store.spill_on_demand(SIZE)
        elif how == "evict":
            self.store.evict()
        else:
            self.store.maintain()

    @rule(limit=st.sampled_from([None, 0, SIZE, 5 * SIZE]))
    def replace_the_policy(self, limit):
        done = []
        self.store.on_retired = lambda: done.append(True)
        self.store.retire()
        if done:
            assert set(self.host) == set(self.model)
            self.store = DeviceStore(self.host, Limit(limit), **self.options)
        else:
            self.store.resume(Limit(limit), **self.options)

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
            Labelled.broken = False
            assert {key: contents(self.store[key]) for key in self.store} == self.model
            self.store.clear()
            now = self.store.statistics()
            assert (now.device_bytes, now.host_bytes, now.disk_bytes) == (0, 0, 0)
            assert (len(self.host), self.host.offset) == (0, 0)
            assert not os.listdir(self.directory)


@pytest.mark.parametrize("immutable", [False, True])
@pytest.mark.parametrize("examples", [30, pytest.param(200, marks=pytest.mark.slow)])
@on_gpu
def test_the_store_is_a_dict(immutable, examples):
    machine = type("Machine", (StoreAgainstDict,), {"immutable": immutable})
    options = settings(
        max_examples=examples,
        stateful_step_count=40,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    with logged():
        run_state_machine_as_test(seed(examples)(machine), settings=options)
