"""A stock CPU worker's NumPy copy of a CuPy result does not take its place."""

from contextlib import contextmanager

import pytest

from tests.harness import MiB, wait_until
from tests.jobs.mixed import GPU_WORKERS, here, mixed_cluster

pytestmark = pytest.mark.cupy

FIRST, SECOND, STOCK = *GPU_WORKERS, "stock-cpu"


def on_loop(function, *args, **kwargs):
    async def call():
        function(*args, **kwargs)

    here.client.sync(call)


def move_copies_only_on_request():
    amm = here.scheduler.extensions["amm"]
    amm.interval = 3600
    on_loop(amm.stop)
    on_loop(amm.start)
    # Or `rebalance` would find these small results not worth moving.
    here.scheduler.MEMORY_REBALANCE_MEASURE = "managed"
    here.scheduler.MEMORY_REBALANCE_SENDER_MIN = 0


@pytest.fixture(scope="module")
def in_client(tmp_path_factory):
    with mixed_cluster(tmp_path_factory.mktemp("copies")) as (_, call):
        call(move_copies_only_on_request)
        yield call


def holders(future):
    return {worker.name for worker in here.scheduler.tasks[future.key].who_has}


def made_and_read_on(*readers, size=100):
    import cupy
    from distributed import wait

    wait(arrays := here.client.map(cupy.ones, [size] * 12, workers=[FIRST], pure=False))
    for name in readers:
        wait(here.client.map(len, arrays, workers=[name], pure=False))
    assert all(holders(array) == {FIRST, *readers} for array in arrays)
    return arrays


@contextmanager
def retired(*names):
    """Within a block, these workers have been retired, but are still there."""
    from distributed.core import Status

    from dask_gpusetup.scheduling.plugin.draining import send_status

    addresses = [here.addresses[name] for name in names]
    try:
        assert here.client.retire_workers(addresses, close_workers=False, remove=False)
        yield
    finally:
        for worker in map(here.scheduler.workers.get, addresses):
            on_loop(send_status, here.scheduler, worker, Status.running)
        wait_until(lambda: len(here.scheduler.running) == len(here.addresses))


def retire():
    arrays = made_and_read_on(STOCK)
    with retired(FIRST):
        assert all(SECOND in holders(array) for array in arrays)
    return arrays


def replicate_everywhere():
    here.client.replicate(arrays := made_and_read_on(STOCK))
    return arrays


def replicate_once():
    here.client.replicate(arrays := made_and_read_on(SECOND, STOCK), n=1)
    return arrays


def rebalance():
    arrays = made_and_read_on(size=MiB // 32)
    here.client.rebalance(arrays, [here.addresses[FIRST], here.addresses[STOCK]])
    assert any(STOCK in holders(array) for array in arrays)
    return arrays


def acquire_replicas():
    """This is how the Active Memory Manager has a worker fetch a copy."""
    request = here.scheduler.request_acquire_replicas
    for array in (arrays := made_and_read_on(STOCK)):
        on_loop(request, here.addresses[SECOND], [array.key], stimulus_id="test")
        wait_until(lambda array=array: SECOND in holders(array))
    return arrays


def have_the_holder_be_busy():
    """A worker that is told so asks the scheduler who else has the result."""

    def be_busy_once(dask_worker):
        stock = dask_worker.handlers["get_data"]

        def get_data(comm, **request):
            dask_worker.handlers["get_data"] = stock
            return {"status": "busy"}

        dask_worker.handlers["get_data"] = get_data

    arrays = made_and_read_on(STOCK)
    here.client.run(be_busy_once, workers=[here.addresses[FIRST]])
    return arrays


def seen_on_a_gpu_after(action):
    def describe(array):
        return type(array).__module__, float(array.mean())

    client = here.client
    return set(client.gather(client.map(describe, action(), workers=[SECOND])))


@pytest.mark.parametrize(
    "action",
    [
        retire,
        replicate_everywhere,
        replicate_once,
        rebalance,
        acquire_replicas,
        have_the_holder_be_busy,
    ],
)
def test_a_gpu_task_still_gets_cupy(in_client, action):
    assert in_client(seen_on_a_gpu_after, action) == {("cupy", 1)}


def retire_every_gpu_worker():
    arrays = made_and_read_on(STOCK)
    with retired(*GPU_WORKERS):
        # This task follows any order to drop a copy, and its result the answer.
        here.client.submit(int, workers=[STOCK], pure=False).result()
        return [STOCK in holders(array) for array in arrays]


def test_the_host_copy_is_kept_if_no_gpu_worker_stays(in_client):
    assert all(in_client(retire_every_gpu_worker))
