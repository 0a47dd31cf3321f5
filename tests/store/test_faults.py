"""No fault fails another key, or loses or hides a value."""

import os
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
from distributed import protocol
from distributed.protocol import cuda_deserialize
from distributed.spill import SpillBuffer

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.runtime.allocators import release_caches
from dask_gpusetup.spill import host_buffers
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.spill.registry import (
    device_type,
    register_device_type,
)
from dask_gpusetup.testing import SimulatedGPU
from dask_gpusetup.testing._call import call_in_process
from dask_gpusetup.transfer.encoder import Recipient
from dask_gpusetup.transfer.sending import outgoing
from tests.harness import missing, wait_until
from tests.store.arrays import Labelled, MiB, checksum, expected, numba_array, pattern
from tests.store.simulated import (
    disk_store,
    failing_disk,
    logged,
    on_gpu,
    on_the_wire,
    put,
)


class Converted(Labelled):
    """Given a host form by one test, as cuDF's tables have."""


cuda_deserialize.register(Converted, lambda _, frames: Converted("a", frames[1]))


def fill(store, keys):
    for i in keys:
        put(store, i, pattern(i) if i % 2 else numba_array(i))


def assert_intact(store, keys):
    assert [checksum(store[i]) for i in keys] == list(map(expected, keys))


def _on_a_small_disk(directory):
    def mount(options):
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", options, "x", directory], check=True
        )

    mount("size=5m")
    host = SpillBuffer(directory, target=3 * MiB)
    store = DeviceStore(host, Limit(2 * MiB))
    with logged() as messages:
        fill(store, range(24))
        assert len(host.disk) == len(os.listdir(directory)) == 4
        assert_intact(store, range(24))
        assert len(messages) == 1
        assert "No space left" in messages[0]

        mount("remount,size=64m")
        wait_until(lambda: store.maintain() or host.memory.total_weight <= 3 * MiB)

        mount("remount,ro")
        fill(store, range(24, 32))
        assert_intact(store, range(32))
        store.clear()
        assert not store
        assert not host
        assert len(messages) == 3
        assert all("Read-only" in message for message in messages[1:])


def test_a_full_and_then_a_read_only_disk(simulate_gpus, tmp_path):
    own_mounts = ["unshare", "-m" if os.geteuid() == 0 else "-rm"]
    if subprocess.run([*own_mounts, "mount", "-t", "tmpfs", "x", tmp_path]).returncode:
        missing("needs a mount namespace")
    env = simulate_gpus(1).env
    (disk := tmp_path / "disk").mkdir()
    python = [*own_mounts, sys.executable]
    call_in_process(_on_a_small_disk, (str(disk),), env, 120, python)


@on_gpu
def test_a_write_that_fails_removes_its_own_file_and_no_other():
    with disk_store(1) as (host, directory), logged() as messages:
        store = DeviceStore(host, Limit(0))
        with open(os.path.join(directory, "notes"), "w"), failing_disk():
            store["a key", 1] = pattern(1)
        assert "Cannot spill" in messages[0]
        assert os.listdir(directory) == ["notes"]


@on_gpu
def test_max_spill_and_dasks_figures():
    with disk_store(2 * MiB, max_spill=5 * MiB) as (host, _), logged() as messages:
        store = DeviceStore(host, Limit(0))
        for i in range(12):
            put(store, i, numba_array(i))
        now = store.statistics()
        assert (now.disk_bytes, now.host_bytes) == (4 * MiB, 8 * MiB)
        assert 4 * MiB < store.spilled_total.disk < 5 * MiB
        assert store.cumulative_metrics["disk-write", "count"] == 4
        assert_intact(store, range(12))
        assert len(messages) == 1
        assert "max-spill" in messages[0]
        store.clear()
        assert store.spilled_total == (0, 0)
        assert store.statistics().disk_bytes == 0


@on_gpu
def test_dasks_compression_applies():
    import dask
    from distributed.protocol.compression import compressions
    from numba import cuda

    assert "zlib" in compressions
    zlib = dask.config.set({"distributed.worker.memory.spill-compression": "zlib"})
    with zlib, disk_store(1) as (host, _):
        store = DeviceStore(host, Limit(0))
        put(store, "x", cuda.to_device(np.zeros(MiB, "u1")))
        assert 0 < store.spilled_total.disk < MiB // 50
        assert checksum(store["x"]) == checksum(np.zeros(MiB, "u1"))


@on_gpu
def test_a_value_that_cannot_be_pickled_holds_up_no_other():
    lock = threading.Lock()
    with disk_store(2 * MiB) as (host, _), logged() as messages:
        store = DeviceStore(host, Limit(2 * MiB))
        put(store, "mixed", [lock, numba_array(100)])
        put(store, "host", [lock, pattern(101)])
        fill(store, range(14))
        assert len(host.disk) >= 11
        assert_intact(store, range(14))
        for key, seed in [("mixed", 100), ("host", 101)]:
            assert store[key][0] is lock
            assert checksum(store[key][1]) == expected(seed)
        assert len(messages) == 1
        assert "cannot be pickled" in messages[0]
        store.clear()
        assert host.offset == 0


@on_gpu
def test_a_value_that_cannot_be_taken_apart_stays_on_the_gpu():
    store = DeviceStore({}, Limit(3 * MiB))
    store["broken"] = Labelled("a", numba_array(100))
    store["holder"] = iter([numba_array(101)])
    Labelled.broken = True
    try:
        with logged() as messages:
            for i in range(8):
                put(store, i, numba_array(i))
            assert_intact(store, range(8))
    finally:
        Labelled.broken = False
    assert store.statistics().device_bytes == 3 * MiB
    assert checksum(store["broken"].array) == expected(100)
    assert checksum(next(store["holder"])) == expected(101)
    assert len(messages) == 2
    assert "this serializer is broken" in messages[0]
    assert "a list_iterator cannot be rebuilt" in messages[1]


@on_gpu
def test_a_value_that_cannot_return_to_be_converted_is_sent_as_it_is():
    class Table(Labelled):
        pass

    register_device_type(Table)
    device_type(Table("a", None)).has_host_form = True  # as cuDF's tables have
    store = DeviceStore({}, Limit(0))
    put(store, "x", Table("a", numba_array(1, 8 * MiB)))
    release_caches()
    neighbour = copies.allocate_device(driver.free_memory() - MiB)
    with logged() as messages:
        frames = on_the_wire(store, "x")
    del neighbour
    assert "cannot return to the GPU" in messages[0]
    assert checksum(protocol.loads(frames)[0].array) == expected(1, 8 * MiB)


@on_gpu
def test_a_replica_that_came_for_a_gpu_is_sent_on_with_its_host_form():
    register_device_type(Converted)
    kind = device_type(Converted("a", None))
    made = []
    kind.has_host_form, kind.host_form = True, lambda value: made.append(value.label)
    first, second = DeviceStore({}, Limit(None)), DeviceStore({}, Limit(None))
    first["x"] = Converted("a", numba_array(1))
    second["x"] = outgoing(first, Recipient(has_gpu=True), "x").encoded
    assert made == []
    on_the_wire(second, "x")
    assert made == ["a"]


def _with_little_to_pin_and_a_second_gpu():
    from numba import cuda

    store = DeviceStore({}, Limit(0))
    with logged() as messages:
        for i in range(6):
            put(store, i, numba_array(i))
        assert 2 * MiB <= store.statistics().pinned_bytes <= 2.5 * MiB
        with cuda.gpus[1]:
            put(store, "elsewhere", numba_array(7))
        assert store.statistics().device_bytes == MiB
        assert_intact(store, range(6))
    with cuda.gpus[1]:
        assert checksum(store["elsewhere"].copy_to_host()) == expected(7)
    return messages


def test_pageable_fall_back_and_a_value_on_another_gpu(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU()] * 2, pinned_limit="2.5MiB")
    pageable, elsewhere = sim.run(_with_little_to_pin_and_a_second_gpu)
    assert "pageable memory" in pageable
    assert "is on GPU 1" in elsewhere


@on_gpu
def test_pinning_is_tried_again_after_a_failure_has_passed():
    store = DeviceStore({}, Limit(0))
    with mock.patch.object(host_buffers, "_PIN_AGAIN_AFTER", 0), logged():
        with mock.patch.object(copies, "pin", side_effect=MemoryError):
            put(store, 0, numba_array(0))
        assert store.statistics().pinned_bytes == 0
        put(store, 2, numba_array(2))
    assert store.statistics().pinned_bytes == MiB
    assert_intact(store, [0, 2])
