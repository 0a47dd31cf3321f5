"""Our reading of CUDA_VISIBLE_DEVICES, against the table and against the driver."""

import ctypes
import os
import uuid
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_gpusetup import visible_devices
from dask_gpusetup.testing import SimulatedGPU
from tests.simulator.calls import in_fork

PREFIXES = ["GPU-aa1", "GPU-aa2", "GPU-bb3", "GPU-cc4"]
# The value, the GPUs that CUDA uses, and whether that deserves a warning.
TABLE = [
    ("", [], False),
    ("-1", [], False),
    ("NoDevFiles", [], False),
    ("none", [], True),
    ("all", [], True),
    ("[0,1]", [], True),
    ("2,1", [2, 1], False),
    ("1, 0", [1, 0], False),
    ("0,1,", [0, 1], False),
    ("0,2,-1,1", [0, 2], True),
    ("1,7,0", [1], True),
    ("0,1,2,1", [], True),
    ("0-3", [0], True),
    ("0;1", [0], True),
    ("0 1", [0], True),
    ("GPU-cc,GPU-aa1", [3, 0], False),
    ("GPU-bb,GPU-aa,GPU-cc", [2], True),
    ("GPU-bb,0", [2], True),
]


@pytest.fixture
def sim(simulate_gpus):
    return simulate_gpus([SimulatedGPU(uuid=prefix) for prefix in PREFIXES])


def ours(value):
    os.environ["CUDA_VISIBLE_DEVICES"] = value
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return visible_devices(), bool(caught)


def test_the_table(sim):
    def read_all():
        unset = visible_devices()
        return unset, [ours(value) for value, _, _ in TABLE]

    unset, found = sim.run(read_all)
    assert [device.uuid for device in unset] == sim.uuids
    assert [
        (value, [device.index for device in devices], warned)
        for (value, _, _), (devices, warned) in zip(TABLE, found, strict=True)
    ] == TABLE


def the_drivers():
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if cuda.cuInit(0):
        return []
    cuda.cuDeviceGetCount(ctypes.byref(count))
    found = [ctypes.create_string_buffer(16) for _ in range(count.value)]
    for ordinal, identity in enumerate(found):
        cuda.cuDeviceGetUuid_v2(identity, ordinal)
    return [str(uuid.UUID(bytes=identity.raw)) for identity in found]


def agrees_with_the_driver(value):
    devices, _ = ours(value)
    assert [device.uuid[4:] for device in devices] == in_fork(the_drivers), value


def test_any_list_means_what_it_means_to_the_driver(sim):
    whole = sim.uuids

    def search():
        entries = st.one_of(
            st.integers(-1, 4).map(str),
            st.sampled_from([*PREFIXES, *whole, "GPU-aa", "GPU-b", "GPU-ff"]),
            st.text("0123 -;x", max_size=3),
        )
        lists = st.lists(entries, max_size=5).map(",".join)
        seeded = settings(derandomize=True, deadline=None, max_examples=200)
        seeded(given(lists)(agrees_with_the_driver))()

    sim.run(search)


def test_both_spellings_of_a_mig_instance(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(mig=["256MiB", "512MiB"])])

    def read_each():
        from dask_gpusetup.hardware.inventory import read_host

        names = [*sim_names, *read_host().cards[0].legacy_mig_names]
        for name in names:
            agrees_with_the_driver(name)
        return [device.uuid for name in names for device in ours(name)[0]]

    sim_names = sim.mig_uuids(0)
    assert sim.run(read_each) == sim_names * 2
