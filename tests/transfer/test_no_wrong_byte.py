"""Any array in any container, through every tier and to every kind of receiver."""

import math
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import wait
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from dask_gpusetup import DeviceAssignment, GPUSetup, SpillPolicy
from dask_gpusetup.hardware.cuda import driver
from tests.harness import wait_until
from tests.transfer import recipes, subclasses, tensors, values
from tests.transfer.recipes import DEVICE_TYPES, DTYPES, HOST_TYPES, Recipe, View
from tests.transfer.workers import started

LIBRARIES = [
    "numba",
    pytest.param("cupy", marks=pytest.mark.cupy),
    pytest.param("torch", marks=pytest.mark.torch),
]
RECEIVERS = {
    "gpu": DEVICE_TYPES,
    "peer": DEVICE_TYPES,
    "bare-gpu": DEVICE_TYPES,
    "cpu": HOST_TYPES,
    "client": HOST_TYPES,
}


@pytest.fixture(scope="module")
def workers(machine, tmp_path_factory):
    names = [name for name in RECEIVERS if name != "client"]
    with started(names, tmp_path_factory.mktemp("bytes"), machine.env) as running:
        yield running


@st.composite
def views(draw, libraries, buffers):
    buffer = draw(st.integers(0, len(buffers) - 1))
    library = draw(st.sampled_from([buffers[buffer]] * 4 + libraries))
    shape = draw(st.lists(st.sampled_from([2, 3, 4, 1, 2, 3, 0]), max_size=3))
    if draw(st.booleans()):  # dense, with its axes in any order
        order = draw(st.permutations(range(len(shape))))
        sizes = [max(1, shape[axis]) for axis in order]
        strides = [math.prod(sizes[order.index(i) + 1 :]) for i in range(len(shape))]
    else:
        stride = st.integers(0 if library == "torch" else -20, 20)
        strides = [draw(stride) for _ in shape]
    before = -sum(
        min(0, s) * max(0, n - 1) for n, s in zip(shape, strides, strict=True)
    )
    offset = before + draw(st.integers(0, 12))
    dtype = draw(st.sampled_from(DTYPES[library]))
    return View(library, buffer, dtype, tuple(shape), tuple(strides), offset)


@st.composite
def any_recipe(draw, libraries):
    buffers = draw(st.lists(st.sampled_from(libraries), min_size=1, max_size=2))
    arrays = draw(st.lists(views(libraries, buffers), min_size=1, max_size=4))

    def containers_of(branches):
        kinds = st.sampled_from(list(values.CONTAINERS))
        return st.tuples(kinds, st.lists(branches, min_size=1, max_size=3))

    others = st.recursive(st.integers(0, len(arrays) - 1), containers_of, max_leaves=3)
    everything = containers_of(others).map(
        lambda drawn: (drawn[0], [*drawn[1], *range(len(arrays))])
    )
    return Recipe(buffers, arrays, draw(st.one_of(everything, others)))


def can_spill(recipe):
    """Whether all of it can: a view of another library's memory may have to stay."""
    return all(view.library == recipe.buffers[view.buffer] for view in recipe.views)


def share_from(nbytes):
    """Recipes are small, and would otherwise all go by socket."""
    from dask_gpusetup.spill import host_buffers
    from dask_gpusetup.transfer import sending, shared_memory

    host_buffers.SMALL = sending.SMALL = shared_memory.SMALL = nbytes


def upload_ahead(key, dask_worker):
    prefetcher = dask_worker.data.tasks.lookahead.prefetcher
    prefetcher.fill(prefetcher.allocate([key], {}))


def stored(workers, recipe, tier):
    def make():  # Dask would search a recipe that was an argument for futures
        return recipes.make(recipe)

    if tier == "device":
        value = workers.submit("gpu", make)
        wait(value)
    else:
        value = workers.spilled(
            make, to_disk=tier == "disk", may_stay=not can_spill(recipe)
        )
        now = workers.run("gpu", lambda dask_worker: dask_worker.data.statistics())
        assert not (can_spill(recipe) and now.device_bytes)
        assert not (tier == "disk" and now.host_bytes)
    assert value.status == "finished", value.result()
    return value


def travel(workers, recipe, tier, receivers, is_ahead=False):
    value, check = stored(workers, recipe, tier), recipes.check
    for name in receivers:
        types = RECEIVERS[name]
        if name == "client":
            check(value.result(120), recipe, types)
            continue
        own = name == "gpu"
        if name == "peer" and is_ahead:
            scheduler = workers.cluster.scheduler
            holders = {value.key: [workers.addresses["gpu"]]}
            workers.client.sync(
                scheduler.gather_on_worker, workers.addresses[name], holders
            )
            workers.run(name, upload_ahead, value.key)
        workers.result(name, lambda v, t=types, w=own: check(v, recipe, t, w), value)
        if not own:  # so that the next receiver gets it from the first worker too
            workers.drop_replica(value, name)
    workers.release(value)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("examples", [25, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "libraries",
    [
        pytest.param("numba"),
        pytest.param("cupy numba", marks=pytest.mark.cupy),
        pytest.param("torch cupy numba", marks=[pytest.mark.torch, pytest.mark.cupy]),
    ],
)
def test_values_arrive_as_they_left(machine, workers, libraries, examples):
    # On real GPUs the client, which is this process, would start CUDA.
    names = [name for name in RECEIVERS if machine.simulator or name != "client"]

    @seed(examples)
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # recipes are small, and shrinking takes minutes
        suppress_health_check=list(HealthCheck),
    )
    @given(
        any_recipe(libraries.split()),
        st.sampled_from(["device", "host", "disk"]),
        st.permutations(names),
        st.sampled_from([16, 2**16]),
        st.booleans(),
    )
    def holds(recipe, tier, receivers, shared_from, is_ahead):
        for name in ("gpu", "peer"):
            workers.run(name, share_from, shared_from)
        travel(workers, recipe, tier, receivers, is_ahead)

    holds()


def kill_at(function, pid):
    """In a receiver: kill a process as the next read of shared memory makes a call."""
    from dask_gpusetup.transfer import shared_memory

    def killing(*args):
        shared_memory.os = os
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not os.listdir(f"/proc/{pid}/fd"))
        return getattr(os, function)(*args)

    shared_memory.os = SimpleNamespace(**{**vars(os), function: killing})


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("examples", [1, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("victim", ["gpu", "peer"])
@pytest.mark.parametrize("moment", ["readlink", "pread"], ids=["before", "after"])
def test_a_kill_around_the_read_of_shared_memory_costs_only_that_transfer(
    workers, victim, moment, examples
):
    whole = View("numba", 0, "float64", (4, 3), (3, 1), 0)  # large enough to be lent

    def with_whole(recipe):
        views = [*recipe.views, whole._replace(buffer=len(recipe.buffers))]
        tree = "list", [recipe.tree, len(recipe.views)]
        return Recipe([*recipe.buffers, "numba"], views, tree)

    @seed(examples)
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        any_recipe(["numba"]).map(with_whole),
        st.sampled_from(["device", "host", "disk"]),
    )
    def holds(recipe, tier):
        survivor = "peer" if victim == "gpu" else "gpu"
        pid = workers.pids[survivor]
        workers.run("gpu", share_from, 16)
        value = stored(workers, recipe, tier)
        workers.run("peer", kill_at, moment, workers.pids[victim])
        checked = workers.submit(
            "peer", lambda v: recipes.check(v, recipe, DEVICE_TYPES), value
        )
        workers.replace(victim)
        checked.result(120)
        assert workers.run(survivor, os.getpid) == pid
        workers.release(value)

    holds()


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_transposed_array(workers, library):
    transposed = View(library, 0, "float64", (3, 2, 4), (4, 12, 1), 0)
    travel(workers, Recipe([library], [transposed], 0), "device", ["peer", "bare-gpu"])


@pytest.mark.parametrize("library", LIBRARIES[:2])
def test_a_stock_senders_array_keeps_its_order(workers, library):
    recipe = Recipe([library], [View(library, 0, "int32", (2, 3, 4), (1, 2, 6), 3)], 0)
    value = workers.submit("bare-gpu", lambda: recipes.finished(recipe))
    for name in ("cpu", "peer"):
        types = RECEIVERS[name]
        workers.result(name, lambda v, t=types: recipes.check(v, recipe, t), value)
        workers.drop_replica(value, name)


@pytest.mark.torch
def test_a_module_arrives_with_its_tied_weights_and_gradients(workers):
    def make():
        import torch

        first, second = (torch.nn.Linear(2, 2, bias=False) for _ in range(2))
        first.weight = second.weight = torch.nn.Parameter(torch.eye(2).cuda())
        first.weight.grad = torch.ones(2, 2).cuda()
        return torch.nn.Sequential(first, second)

    def describe(model):
        (weight,) = model.parameters()
        return weight.device.type, weight.tolist(), weight.grad.tolist()

    model = workers.submit("gpu", make)
    for name, device in [("cpu", "cpu"), ("peer", "cuda")]:
        found = workers.result(name, describe, model)
        assert found == (device, [[1, 0], [0, 1]], [[1, 1], [1, 1]])
        workers.drop_replica(model, name)
    workers.release(model)


@pytest.mark.torch
def test_sparse_and_quantized_tensors_and_subclasses_arrive(workers):
    for kind in tensors.KINDS:
        value = workers.submit("gpu", tensors.make, kind)
        _, wanted = workers.result("gpu", tensors.describe, value)
        for name, device in [("cpu", "cpu"), ("bare-gpu", "cuda:0")]:
            assert workers.result(name, tensors.describe, value) == (device, wanted)
            workers.drop_replica(value, name)
        workers.release(value)


@pytest.mark.torch
@pytest.mark.parametrize("kind", tensors.WITH_GRADIENT)
def test_they_arrive_with_their_gradients(workers, kind):
    value = workers.submit("gpu", tensors.with_gradient, kind)
    wanted = workers.result("gpu", tensors.describe_with_gradient, value)
    for name, device in [("cpu", "cpu"), ("peer", "cuda:0"), ("bare-gpu", "cuda:0")]:
        found = workers.result(name, tensors.describe_with_gradient, value)
        assert found == tuple((device, rest) for _, rest in wanted)
        workers.drop_replica(value, name)
    workers.release(value)


@pytest.mark.parametrize("library", LIBRARIES[:2])
@pytest.mark.parametrize("own", ["pickling", "serializer"])
def test_a_subclass_of_an_array_keeps_all_that_stock_dask_keeps(workers, library, own):
    for sender, name in [("bare-gpu", "peer"), ("gpu", "peer"), ("gpu", "bare-gpu")]:
        workers.result(name, lambda: bool(subclasses.define(library, own)))
        value = workers.submit(sender, subclasses.make, library, own)
        found = workers.result(name, subclasses.describe, value)
        assert found == ("Tagged", "kept", bytes(range(8)))


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_unknown_holder_arrives_on_the_receivers_own_gpu(
    simulate_gpus, cluster, library
):
    # With RMM, Dask starts CUDA before a plugin arrives, so one worker's GPU is not its
    # device 0. Where RMM is not installed, a metric of that name stands in for it.
    preload = (
        "import ctypes\n"
        "def dask_setup(worker):\n"
        "    ctypes.CDLL('libcuda.so.1').cuInit(0)\n"
        "    worker.metrics = {'rmm': lambda worker: {}, **worker.metrics}\n"
    )
    env, client = simulate_gpus(2).env, cluster.client
    for _ in range(2):
        cluster.worker("--preload", preload, env=env)
    addresses = cluster.wait_for(2)
    client.register_plugin(GPUSetup(DeviceAssignment(), SpillPolicy()))

    def make():
        large = np.zeros(16 * 2**20, "u1")  # so that it is read off the event loop
        others = list(map(tensors.make, tensors.KINDS)) if library == "torch" else []
        return SimpleNamespace(t=recipes.as_array(library, large), others=others)

    def ordinals(value):
        assert all(other.device == value.t.device for other in value.others)
        return recipes.ordinal_of(value.t), driver.own_ordinal()

    found = set()
    for sender, receiver in (addresses, addresses[::-1]):
        value = client.submit(make, workers=[sender], pure=False)
        found.add(client.submit(ordinals, value, workers=[receiver]).result(120))
    assert found == {(0, 0), (1, 1)}
