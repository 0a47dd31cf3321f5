"""What pieces accept, refuse and plan. None of this needs a GPU."""

import pickle
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_gpusetup import (
    ConfigError,
    Device,
    DeviceAssignment,
    GPUSetup,
    PreImport,
    ResourceTags,
    RMMPool,
    SetupError,
    Slot,
    SpillPolicy,
)
from dask_gpusetup.settings import travel
from tests.harness import MiB

seeded = settings(derandomize=True, deadline=None, database=None)


def slot(name="NVIDIA H100 80GB HBM3", memory=1024 * MiB, **options):
    return Slot(Device(0, "GPU-0", name, memory), **options)


@pytest.mark.parametrize(
    ("written", "size"),
    [
        (8_000_000_000, 8_000_000_000),
        (8e9, 8_000_000_000),
        ("8e9", 8_000_000_000),
        ("8GiB", 8 * 2**30),
        (" 8 gb ", 8_000_000_000),
        ("1.5GB", 1_500_000_000),
        (24 * 2**30 * 0.7, 18_038_862_643),
        ("1234.5", 1234),
        ("+1kB", 1000),
        (Decimal("0.5"), 0.5),
        (False, None),
        (0.5, 0.5),
        ("0.5", 0.5),
        ("50%", 0.5),
        (1.0, 1.0),
        (0, None),
        ("0", None),
        (None, None),
    ],
)
def test_sizes(written, size):
    found = RMMPool(written).size
    assert (found, type(found)) == (size, type(size))


@pytest.mark.parametrize(
    ("written", "nbytes"), [("1B", 1), ("0.1kB", 100), (100.5, 100)]
)
def test_a_few_bytes_stay_bytes_on_every_way_to_a_worker(written, nbytes):
    setup = GPUSetup(piece := SpillPolicy(written))
    assert piece.device_limit == piece.plan(slot()).figures["device-limit"] == nbytes
    assert repr(piece) == f"SpillPolicy(device_limit='{nbytes}B')"
    assert GPUSetup.from_config(travel.decode(travel.encode(setup))) == setup
    assert pickle.loads(pickle.dumps(piece)).plan(slot()) == piece.plan(slot())


@pytest.mark.parametrize(
    "written",
    [1, "1", 1.5, 8, "", "GB", -1, True, "1,5GB", "150%", "8 GiG", float("nan"), [1]],
)
def test_a_bad_size_is_named(written):
    with pytest.raises(ConfigError, match="Write") as caught:
        RMMPool(written)
    assert f"size={written!r}" in str(caught.value)


@seeded
@given(st.integers(1, 10**6), st.sampled_from(["kB", "MiB", "GB"]), st.booleans())
def test_a_size_means_the_same_however_it_is_spelt(number, unit, spaced):
    text = f"{number} {unit.upper()}" if spaced else f"{number}{unit.lower()}"
    assert RMMPool(text).size == number * {"kB": 1000, "MiB": MiB, "GB": 10**9}[unit]


@seeded
@given(st.one_of(st.text("0123456789.,_e+-% GgiBb"), st.floats(), st.integers()))
def test_any_size_is_refused_or_has_a_normal_form(written):
    try:
        size = RMMPool(written).size
    except ConfigError:
        return
    assert size is None or (0 < size <= 1 if type(size) is float else size >= 1)
    assert RMMPool(size).size == size


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (DeviceAssignment, {"devices": "0,x"}, "'x', which is neither"),
        (DeviceAssignment, {"devices": "0-3"}, "'0-3', which is neither"),
        (DeviceAssignment, {"devices": [0, 0]}, "repeats a GPU"),
        (DeviceAssignment, {"devices": [0, "GPU-aa"]}, "mixes indices"),
        (DeviceAssignment, {"devices": [0.5]}, "is not a list"),
        (DeviceAssignment, {"exclude": "0,x"}, "exclude=.*'x', which is neither"),
        (DeviceAssignment, {"workers_per_gpu": 0}, "workers_per_gpu=0"),
        (DeviceAssignment, {"when_full": "shre"}, "Did you mean 'share'"),
        (DeviceAssignment, {"hide_peers": "maybe"}, "true or false"),
        (DeviceAssignment, {"devices": [], "require_gpu": True}, "Drop one"),
        (RMMPool, {"kind": "async", "managed": True}, "neither managed"),
        (RMMPool, {"size": 0.8, "maximum": 0.5}, "above maximum"),
        (RMMPool, {"size": 0.5, "kind": "direct"}, "reserves nothing"),
        (RMMPool, {"release_threshold": 0.5}, "needs kind='async'"),
        (RMMPool, {"libraries": ["cupi"]}, "Did you mean 'cupy'"),
        (RMMPool, {"upstream": "no colon"}, "module:function"),
        (PreImport, {"modules": "os; import sys"}, "not the name of a module"),
        (ResourceTags, {"extra": {"FAST": -1}}, "-1 of 'FAST'"),
    ],
)
def test_bad_arguments_are_refused_when_the_piece_is_built(kind, arguments, message):
    with pytest.raises(ConfigError, match=message):
        kind(**arguments)


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("NVIDIA H100 80GB HBM3", "GPU-H100"),
        ("NVIDIA A100-SXM4-40GB", "GPU-A100"),
        ("NVIDIA A100-PCIE-40GB MIG 1g.5gb", "GPU-A100"),
        ("Tesla V100-SXM2-16GB", "GPU-V100"),
        ("NVIDIA GeForce RTX 4090", "GPU-RTX-4090"),
    ],
)
def test_tags(name, tag):
    plan = ResourceTags({"FAST": 2}).plan(slot(name, workers_per_gpu=2))
    assert plan.resources == {"GPU": 1, "GPU-MEMORY": 512 * MiB, tag: 1, "FAST": 2}


def test_a_cpu_worker_gets_only_the_extra_tags():
    assert ResourceTags({"FAST": 2}).plan(Slot()).resources == {"FAST": 2}


def test_a_pool_is_an_aligned_fraction_of_the_slot():
    figures = RMMPool(0.3).plan(slot(workers_per_gpu=2)).figures
    assert figures["size"] % 256 == figures["maximum"] % 256 == 0
    assert 0 <= 0.3 * 512 * MiB - figures["size"] < 256


@pytest.mark.parametrize(("memory", "headroom"), [(1000, 100), (80 * 1024, 2048)])
def test_a_pool_leaves_headroom_by_default(memory, headroom):
    figures = RMMPool().plan(slot(memory=memory * MiB)).figures
    assert (figures["size"], figures["maximum"]) == (0, (memory - headroom) * MiB)


def test_only_a_managed_pool_may_exceed_the_slot():
    assert RMMPool("2GiB", managed=True).plan(slot()).figures["size"] == 2048 * MiB
    with pytest.raises(SetupError, match=r"asked for 2\.00 GiB.*1\.00 GiB"):
        RMMPool("2GiB").plan(slot())


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(SetupError("it broke", "Mend it", "Piece()")))
    assert str(error) == "Piece(): it broke. Mend it."


def test_endless_values_are_refused():
    with pytest.raises(ConfigError, match="is not a size"):
        RMMPool("1" * 10**6 + "!")  # for which a search that backtracks takes hours
    endless = []
    endless.append(endless)
    with pytest.raises(ConfigError, match="devices"):
        GPUSetup.from_config({"device-assignment": {"devices": endless}})
