"""Pinning is slow, so nobody waits for it, and what is pinned is used again."""

import gc
import os
import threading
import weakref
from contextlib import contextmanager

import pytest

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.eviction import UnknownSchedule
from dask_gpusetup.spill.limits import Limit
from tests.harness import MiB, wait_until
from tests.store.arrays import checksum, expected, numba_array
from tests.store.simulated import gpu_process, on_gpu, put

__all__ = ["gpu_process"]


@contextmanager
def slow_pinning(**options):
    """A store with a background, an event that pinning waits for, and what it pins."""
    may_pin, sizes, pin = threading.Event(), [], copies.pin

    def slow(address, nbytes):
        assert may_pin.wait(60)
        pin(address, nbytes)
        sizes.append(nbytes)

    store = DeviceStore({}, Limit(0), **options)
    loop = threading.Thread(target=store.serve, args=[UnknownSchedule()])
    loop.start()
    loop.join()
    store.tier.background._loop_thread = -1  # its number would be given out again
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copies, "pin", slow)
        try:
            yield store, may_pin, sizes
        finally:
            may_pin.set()
            store.stop_serving()


def one_round(store, count, nbytes):
    for i in range(count):
        put(store, i, numba_array(i, nbytes))
    assert store.statistics().device_bytes == 0
    for i in range(count):
        assert checksum(store[i]) == expected(i, nbytes)
        del store[i]


@on_gpu
def test_values_spill_and_return_while_nothing_can_be_pinned():
    with slow_pinning() as (store, may_pin, sizes):
        one_round(store, 4, 8 * MiB)
        assert store.statistics().pinned_bytes == 0
        may_pin.set()
        wait_until(lambda: len(sizes) == 6)
        # One buffer may have been begun. The chunks, which serve every copy, are next.
        assert sorted(sizes[:3]) == [4 * MiB, 4 * MiB, 8 * MiB]


@on_gpu
def test_the_next_round_of_a_job_pins_nothing():
    with slow_pinning() as (store, may_pin, sizes):
        may_pin.set()
        one_round(store, 6, MiB)
        wait_until(lambda: store.statistics().pinned_bytes == 6 * MiB)
        one_round(store, 6, MiB)
        assert len(sizes) == 6


@on_gpu
def test_as_much_is_kept_idle_as_may_be_pinned():
    store = DeviceStore({}, Limit(0), pinned_limit=6 * 2**30)
    store.buffers._pin_again_at = float("inf")  # so that the host pays for none of it
    taken = [store.buffers.take(2**30) for _ in range(8)]
    taken.clear()
    assert store.buffers.idle_bytes == 6 * 2**30


@on_gpu
def test_a_forked_child_has_neither_the_buffers_nor_the_shared_file():
    buffers = DeviceStore({}, Limit(0)).buffers
    views = [buffers.take(MiB, shared).view for shared in (False, True)]
    blocks = list(map(buffers.block_of, views))

    def traces(pid):
        with open(f"/proc/{pid}/maps") as maps:
            spans = [[int(n, 16) for n in line.split()[0].split("-")] for line in maps]
        mapped = [any(a <= block.address < b for a, b in spans) for block in blocks]
        return [*mapped, os.path.exists(f"/proc/{pid}/fd/{blocks[1].file.fd}")]

    assert traces("self") == [True] * 3
    if not (child := os.fork()):
        os._exit(sum(traces("self")))
    assert os.waitpid(child, 0)[1] == 0


@on_gpu
def test_pinned_buffers_go_with_their_store():
    store = DeviceStore({}, Limit(0))
    block = weakref.ref(store.buffers.block_of(store.buffers.take(MiB).view))
    assert block().is_pinned
    del store
    gc.collect()
    assert block() is None
