"""Run many tests in one process on one simulated GPU, since a process is dear."""

import asyncio
import functools
import gc
import importlib
import inspect
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
from distributed import protocol
from distributed.spill import SpillBuffer

from dask_gpusetup.spill.array_interface import is_device_frame
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.testing import SimulatedGPU, Simulator
from dask_gpusetup.transfer.encoder import Recipient
from dask_gpusetup.transfer.sending import outgoing
from tests.harness import MiB, wait_until

GPU_MEMORY = 128 * MiB


@pytest.fixture(scope="module")
def gpu_process():
    with Simulator([SimulatedGPU(GPU_MEMORY)]) as simulator:
        spawn = multiprocessing.get_context("spawn")
        with pytest.MonkeyPatch.context() as patch:
            for name in list(os.environ):
                if name.startswith(("CUDA_VISIBLE", "SLURM_", "DASK_GPUSETUP")):
                    patch.delenv(name)
            for name, value in simulator.env.items():
                patch.setenv(name, value)
            pool = ProcessPoolExecutor(1, spawn)
            pid = pool.submit(os.getpid).result()
        try:
            yield pool
        finally:
            pool.shutdown(wait=False)
            for child in multiprocessing.active_children():
                if child.pid == pid:
                    child.kill()


def on_gpu(test):
    """Run a test, plain or async, in `gpu_process`. It may be parametrized."""

    @functools.wraps(test)
    def forward(gpu_process, **arguments):
        gpu_process.submit(_run, test.__module__, test.__name__, arguments).result()

    own = inspect.Parameter("gpu_process", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    given = inspect.signature(test).parameters.values()
    forward.__signature__ = inspect.Signature([own, *given])
    return forward


def _run(module, name, arguments):
    from dask_gpusetup.runtime.allocators import release_caches

    test = getattr(importlib.import_module(module), name).__wrapped__
    gc.collect()
    release_caches()
    failure = None
    try:
        if inspect.iscoroutinefunction(test):
            asyncio.run(test(**arguments))
        else:
            test(**arguments)
    except pytest.fail.Exception:  # which cannot be pickled, even as a context
        failure = traceback.format_exc()
    assert failure is None, failure


def put(store, key, value):
    """Hand a value over to a store that has no worker, and let it spill if it must.

    During ``store[key] = value`` the caller holds the value, so that it stays.
    """
    store[key] = value
    del value
    with store.tier.lock:
        store.tier.requeue_held()
    store.maintain()


@contextmanager
def disk_store(target, **options):
    """Dask's own store, and its directory."""
    with tempfile.TemporaryDirectory() as directory:
        yield SpillBuffer(directory, target, **options), directory


@contextmanager
def failing_disk():
    """Writes to any file fail, after their first 4 kB."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    # An import meanwhile would leave a cut-off .pyc, which breaks every later one.
    with mock.patch.object(sys, "dont_write_bytecode", True):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def logged():
    """The messages that the package logs in a block, kept from going elsewhere."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("distributed.worker.gpusetup")
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield messages
    finally:
        logger.propagate = True
        logger.removeHandler(handler)


def on_the_wire(store, key, **recipient):
    """The frames of a reply that carries one of the store's values."""
    to = Recipient(**{"serializers": ("dask", "pickle"), **recipient})
    message = [protocol.to_serialize(outgoing(store, to, key))]
    return protocol.dumps(message, to.serializers, context={"compression": None})


def sent(store, key, **recipient):
    """The value as a receiver in this process gets it."""
    frames = on_the_wire(store, key, **recipient)
    return protocol.loads([f if is_device_frame(f) else bytearray(f) for f in frames])[
        0
    ]


def round_trip(value):
    """``value``, which nothing else holds, after a trip through host and disk."""
    with disk_store(target=1) as (host, _), logged() as messages:
        store = DeviceStore(host, Limit(0))
        box = [value]
        del value
        put(store, "x", box.pop())
        now = store.statistics()
        assert (now.device_bytes, now.host_bytes, messages) == (0, 0, [])
        return store["x"]


def spill(store, key, may_stay=False):
    """Spill a result. Its task's thread holds it for a moment after it is reported."""

    def has_left():
        store.spill_on_demand(2**30)
        # A value of empty arrays has nothing to spill.
        return may_stay or store.is_spilled(key) or not store.statistics().device_bytes

    wait_until(has_left, f"{key} to leave the device")
