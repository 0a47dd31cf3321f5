"""What arrives from a peer is counted, and does not fill the GPU."""

from types import SimpleNamespace

from distributed import wait

from dask_gpusetup import report
from dask_gpusetup.testing import SimulatedGPU, Simulator
from tests.harness import MiB
from tests.store.arrays import checksum, expected, numba_array
from tests.transfer.workers import started


def boxed(seed):
    """Dask takes this for a few bytes, and so fetches any number in one reply."""
    return SimpleNamespace(array=numba_array(seed, 2 * MiB))


def test_replicas_are_counted_and_more_objects_arrive_than_the_gpu_holds(tmp_path):
    with Simulator([SimulatedGPU(16 * MiB)] * 2) as simulator:
        env = {**simulator.env, "CUDA_VISIBLE_DEVICES": None}
        with started(["gpu", "peer"], tmp_path, env) as workers:
            client, peer = workers.client, workers.addresses["peer"]
            arrays = client.map(numba_array, range(6), nbytes=8 * MiB, workers=["gpu"])
            wait(arrays)
            client.replicate(arrays)
            rows = report(client).to_dict()["workers"]
            (memory,) = (row["memory"] for row in rows if row["address"] == peer)
            assert (memory["device"], memory["host"] // MiB) == (0, 48)

            boxes = client.map(boxed, range(20), workers=["gpu"])
            wait(boxes)
            reads = client.map(lambda box: checksum(box.array), boxes, workers=["peer"])
            assert client.gather(reads) == [expected(i, 2 * MiB) for i in range(20)]
