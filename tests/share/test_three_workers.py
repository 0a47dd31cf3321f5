"""Three worker processes on one GPU, with real CuPy and PyTorch."""

import pytest
from distributed import wait

from dask_gpusetup.testing import SimulatedGPU
from tests.harness import PRELOAD, MiB
from tests.share import work

# A slot of 160 MiB, less the context, less 5 MiB for the context to grow.
GPU = SimulatedGPU(480 * MiB, context_memory=25 * MiB)
SHARE = 130


@pytest.mark.parametrize(
    "library",
    [
        pytest.param("cupy", marks=pytest.mark.cupy),
        pytest.param("torch", marks=pytest.mark.torch),
    ],
)
def test_each_stops_at_its_own_share_and_spills_within_it(
    simulate_gpus, cluster, library
):
    sim, client = simulate_gpus([GPU]), cluster.client
    flags = *PRELOAD, "--workers-per-gpu", "3", "--gpu-profile", "deep-learning"
    cluster.worker(*flags)
    cluster.worker(*flags)
    cluster.worker(*flags, "--pre-import", library)
    workers = cluster.wait_for(3)

    def on(worker, function, *args):
        return client.submit(function, *args, workers=[worker], pure=False)

    # One after the other, so that the first could take everything.
    for worker in workers:
        assert on(worker, work.fill, library).result()[0] == SHARE
    assert sim.used_memory(0) == 3 * (SHARE + 25) * MiB
    capped = {"state": "capped", "cap": SHARE * MiB, "error": None}
    for found in client.run(work.status).values():
        assert (found["share"], found["context"]) == (SHARE * MiB, 25 * MiB)
        assert found["libraries"][library] == capped

    # The other two stay full, while this one holds three times its share.
    worker, seeds = workers[0], range(40)
    on(worker, work.drop).result()
    arrays = [on(worker, work.upload, library, seed) for seed in seeds]
    wait(arrays)
    found = client.gather([on(worker, work.seed_of, array) for array in arrays])
    assert found == [(library, seed) for seed in seeds]
    assert sim.used_memory(0) <= 3 * (SHARE + 25) * MiB
