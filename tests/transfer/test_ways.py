"""`scatter`, actors and `Client.run`, between processes with a GPU and without one.

The worker `gpu` has 16 MiB. One client has a GPU of its own, and `client` has none.
"""

import multiprocessing
import sys
from contextlib import ExitStack

import pytest
from distributed import Client
from distributed.protocol.serialize import families

from dask_gpusetup.testing import SimulatedGPU, Simulator
from dask_gpusetup.transfer.cuda_tensors import pickling_cuda_tensors
from tests.conftest import Machine
from tests.harness import PRELOAD, Command, MiB, wait_until
from tests.jobs.workers import environment
from tests.transfer import ways
from tests.transfer.ways import described

pytestmark = pytest.mark.cupy
TORCH = [pytest.param(kind, marks=pytest.mark.torch) for kind in ("tensor", "model")]
KINDS = ["cupy", "numba", "object", "list", *TORCH]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ways")
    with ExitStack() as stack:
        gpus = [SimulatedGPU(512 * MiB), SimulatedGPU(16 * MiB)]
        simulator = stack.enter_context(Simulator(gpus))
        with environment(directory, Machine(simulator).env):
            pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
            address = pool.apply(ways.start)
            argv = [sys.executable, "-m", "dask", "worker", address, *PRELOAD]
            argv += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
            argv += ["--no-dashboard", "--no-nanny", "--memory-limit", "0"]
            argv += ["--nthreads", "1"]
            for name, profile, gpu in [("gpu", "default", "1"), ("cpu", "cpu", "")]:
                flags = "--name", name, "--gpu-profile", profile
                log, env = directory / f"{name}.log", {"CUDA_VISIBLE_DEVICES": gpu}
                stack.callback(Command([*argv, *flags], log, env, directory).kill)
        wait_until(lambda: pool.apply(ways.is_mixed), "the workers")
        yield pool, stack.enter_context(Client(address))


@pytest.fixture
def with_gpu(started):
    """Call a function in the process of the client that has a GPU."""
    return lambda function, *args: started[0].apply_async(function, args).get(100)


@pytest.fixture
def client(started):
    return started[1]


def all_described(kind, count, on_gpu):
    return [described(kind, seed, on_gpu) for seed in range(count)]


@pytest.mark.parametrize(
    ("kind", "count", "direct"),
    [
        ("cupy", 96, False),
        ("cupy", 24, True),
        *((kind, 24, False) for kind in ("numba", "object", "list")),
        pytest.param("tensor", 24, True, marks=pytest.mark.torch),
        pytest.param("model", 24, False, marks=pytest.mark.torch),
    ],
)
def test_more_is_scattered_than_the_gpu_holds(with_gpu, kind, count, direct):
    # Only the scheduler knows which workers have a GPU.
    options = {"direct": True, "workers": "gpu"} if direct else {}
    found = with_gpu(ways.scatter, kind, count, options)
    assert found == ({"gpu"}, all_described(kind, count, True))


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_scattered_to_a_cpu_worker_is_followed_to_a_gpu(with_gpu, kind):
    found = with_gpu(ways.scatter, kind, 2, {"workers": "cpu"})
    assert found == ({"cpu"}, all_described(kind, 2, True))
    assert with_gpu(ways.read_scattered_on, "cpu") == all_described(kind, 2, False)


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("kind", ["cupy", "object", TORCH[1]])
def test_a_broadcast_gives_each_worker_its_own_form(with_gpu, kind, direct):
    found = with_gpu(ways.scatter, kind, 20, {"broadcast": True, "direct": direct})
    assert found == ({"gpu", "cpu"}, all_described(kind, 20, True))
    assert with_gpu(ways.read_scattered_on, "cpu") == all_described(kind, 20, False)


@pytest.mark.parametrize("kind", ["cupy", TORCH[1]])
def test_a_client_may_pickle_all_that_it_scatters(with_gpu, kind):
    assert with_gpu(ways.scatter_from_another_client, kind) == described(kind, 0, True)


def test_host_values_in_the_same_scatter_stay_what_they_are(with_gpu):
    arrays = [described("cupy", 0, True), described("cupy", 1, False)]
    assert with_gpu(ways.scatter_beside_host_values) == (arrays, {"text": "cupy"}, None)


def test_a_value_that_cannot_be_rebuilt_fails_its_scatter(with_gpu, client):
    with pytest.raises(ModuleNotFoundError, match="not_installed_here"):
        with_gpu(ways.scatter_what_cannot_be_rebuilt)
    stored = client.run(lambda dask_worker: "lost" in dask_worker.data)
    assert list(stored.values()) == [False, False]


@pytest.mark.parametrize("kind", ["cupy", "numba", TORCH[0]])
def test_a_task_scatters_more_than_its_gpu_holds(client, kind):
    task = client.submit(ways.scatter_in_task, kind, 24, workers=["gpu"])
    assert task.result(100) == (all_described(kind, 24, True), True, set())


@pytest.mark.parametrize("kind", KINDS)
def test_arguments_reach_a_full_gpu_and_a_worker_without_one(with_gpu, kind):
    # For a larger tensor PyTorch would take 20 MiB at once.
    size = MiB if kind in ("tensor", "model") else 3 * MiB
    expected = {
        name: tuple(described(kind, seed, name == "gpu", size) for seed in (1, 2))
        for name in ("gpu", "cpu")
    }
    if kind != "numba":  # `Client.run` pickles its arguments, which Numba's refuse
        with_gpu(ways.fill_gpu)
        assert with_gpu(ways.pass_to_run, kind, size) == expected
    with_gpu(ways.fill_gpu)
    for name in expected:
        assert with_gpu(ways.pass_to_actor, name, kind, size) == expected[name]


def test_an_argument_that_cannot_fit_fails_its_call(with_gpu):
    with pytest.raises(MemoryError):
        with_gpu(ways.pass_to_actor, "gpu", "cupy", 17 * MiB)
    with pytest.raises(MemoryError):
        with_gpu(ways.pass_to_run, "cupy", 17 * MiB)


@pytest.mark.parametrize("kind", KINDS)
def test_results_reach_clients_with_a_gpu_and_without(with_gpu, client, kind):
    assert with_gpu(ways.results_of_calls, kind) == [described(kind, 1, True)] * 3
    assert ways.results_of_calls(kind, client) == [described(kind, 1, False)] * 3


@pytest.mark.parametrize("kind", ["cupy", TORCH[0]])
def test_an_actor_passes_device_data_to_one_without_a_gpu(client, kind):
    first, second = (ways.keeper_on(client, name) for name in ("gpu", "cpu"))
    assert first.call(second, kind).result(60) == (described(kind, 0, False),) * 2


def test_dasks_serializer_is_put_back_by_the_last_user():
    stock, first, second = families["dask"], ExitStack(), ExitStack()
    first.enter_context(pickling_cuda_tensors())
    second.enter_context(pickling_cuda_tensors())
    first.close()
    assert families["dask"] != stock
    second.close()
    assert families["dask"] == stock
