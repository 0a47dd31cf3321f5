"""What can be done with a value while its bytes are on their way."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.eviction import UnknownSchedule
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.spill.undecoded import UndecodedValue
from tests.harness import wait_until
from tests.store.arrays import MiB, checksum, expected, numba_array, pattern
from tests.store.in_flight import copies_in_flight
from tests.store.simulated import disk_store, logged, on_gpu, put, sent


@contextmanager
def in_flight(function, *args):
    """Within a block, a thread's call is held up in its first copy."""
    with ThreadPoolExecutor(1) as thread, copies_in_flight() as flight:
        flight.hold()
        flight.call = thread.submit(function, *args)
        assert flight.is_reached.wait(120)
        with flight.sparing_this_thread():
            yield flight


def holding(limit=None, **options):
    store = DeviceStore({}, Limit(limit), **options)
    put(store, "x", numba_array(1))
    return store


def sizes(store):
    now = store.statistics()
    return now.device_bytes, now.host_bytes


@on_gpu
def test_a_value_that_is_leaving_is_read_with_no_copy_and_keeps_a_change():
    store = holding()
    with in_flight(store.spill_on_demand, MiB):
        store["x"].copy_to_device(pattern(2))
        assert store.statistics().unspill_count == 0
    assert (sizes(store), store.statistics().spill_count) == ((0, MiB), 2)
    assert checksum(store["x"]) == expected(2)


@pytest.mark.parametrize("way", ["out", "in"])
@on_gpu
def test_a_value_in_flight_is_sent_and_deleted(way):
    store = holding(None if way == "out" else 0)
    move = (store.spill_on_demand, MiB) if way == "out" else (store.get, "x")
    with in_flight(*move):
        assert checksum(sent(store, "x")) == expected(1)
        del store["x"]
        assert "x" not in store
    assert (sizes(store), store.host) == ((0, 0), {})


@pytest.mark.parametrize("way", ["out", "in"])
@on_gpu
def test_a_copy_that_fails_loses_nothing(way):
    store = holding(None if way == "out" else 0)
    move = (store.spill_on_demand, MiB) if way == "out" else (store.get, "x")
    with logged(), in_flight(*move) as flight:
        flight.fault = copies.CopyError("injected")
    assert (flight.call.exception() is None) == (way == "out")
    assert checksum(store["x"]) == expected(1)
    assert store.statistics().failures == (way == "out")


@on_gpu
def test_failing_is_said_while_it_keeps_the_store_above_its_limit():
    with logged(), copies_in_flight() as flight:
        flight.fault = MemoryError("no host memory")
        store = holding(0)
        assert "no host memory" in store.statistics().failing
        flight.fault = None
        store.maintain()
    assert (store.statistics().failing, sizes(store)) == (None, (0, MiB))


@pytest.mark.parametrize("nbytes", [8 * MiB, 8 * MiB + 8])
@on_gpu
def test_a_value_above_the_pinned_limit_goes_through_it_in_overlapping_chunks(nbytes):
    store, events = DeviceStore({}, Limit(0), pinned_limit=2 * MiB), []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("to_host", "to_device", "wait"):
            real = getattr(copies.Stream, name)
            patch.setattr(
                copies.Stream,
                name,
                lambda *a, n=name, f=real: events.append(n) or f(*a),
            )
        put(store, "x", numba_array(1, nbytes))
        assert checksum(store["x"]) == expected(1, nbytes)
    chunks = -(-nbytes // (MiB // 2))
    assert events.count("to_host") == events.count("to_device") == chunks
    assert events[:3] == ["to_host", "to_host", "wait"]
    assert store.statistics().pinned_bytes == MiB


@on_gpu
def test_the_event_loop_neither_writes_device_data_nor_waits_for_a_write():
    writing, may_end, threads = threading.Event(), threading.Event(), set()
    with disk_store(target=2 * MiB + 4096) as (host, _):
        dump = host.slow.data.dump

        def slow_dump(value):
            threads.add(threading.get_ident())
            writing.set()
            assert may_end.wait(120)
            return dump(value)

        host.slow.data.dump = slow_dump
        store = DeviceStore(host, Limit(0))
        put(store, "a", numba_array(1))
        put(store, "b", numba_array(2))
        store.serve(UnknownSchedule())
        store["host"] = pattern(3)  # "a" must make way
        assert writing.wait(120)
        assert checksum(sent(store, "a")) == expected(1)
        del store["a"]
        assert checksum(store["host"]) == expected(3)
        may_end.set()
        wait_until(lambda: not store.tier.host._leaving)
        assert threading.get_ident() not in threads
        assert (len(host.disk), host.spilled_total) == (0, (0, 0))
        store.stop_serving()


@on_gpu
def test_the_event_loop_does_not_write_a_device_value_that_has_arrived():
    with disk_store(target=1) as (host, _):
        threads, dump = [], host.slow.data.dump
        host.slow.data.dump = lambda v: threads.append(threading.get_ident()) or dump(v)
        store = DeviceStore(host, Limit(0))
        store.serve(UnknownSchedule())
        put(store, "x", UndecodedValue(pickle.dumps({}), [bytearray(MiB)]))
        wait_until(lambda: store.statistics().disk_bytes == MiB)
        assert threading.get_ident() not in threads
        del store["x"]
        assert store.statistics().disk_bytes == store.statistics().host_bytes == 0
        store.stop_serving()
