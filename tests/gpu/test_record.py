"""The record of tasks that run real kernels, with each library's own allocator."""

import time

import pytest

from dask_gpusetup import GPUSetup, local_cluster, report
from tests.harness import LOOPBACK, MiB
from tests.simulator.calls import require

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

COUNT = 16 * MiB  # of four bytes each


def add_for_a_while(library):
    """Keep the GPU busy with sums that need three or four arrays at once."""
    module = pytest.importorskip(library)
    if library == "cudf":
        array = module.Series(pytest.importorskip("cupy").ones(COUNT, "f4")) + 0
    elif library == "torch":
        array = module.ones(COUNT, device="cuda")
    else:
        array = getattr(module, "numpy", module).ones(COUNT, "float32")
    total = getattr(module, "reduce_sum", lambda values: values.sum())
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        float(total((array + array) + array))


@pytest.mark.parametrize("library", ["cupy", "torch", "cudf", "jax", "tensorflow"])
def test_temporaries_count_and_the_gpu_is_seen_to_be_busy(on_host, library):
    require(library)

    def main():
        setup = GPUSetup.from_profile("pool" if library == "cudf" else "default")
        with (
            local_cluster(setup, n_workers=1, **LOOPBACK) as cluster,
            cluster.get_client() as client,
        ):
            client.submit(add_for_a_while, library, key="add").result()
            return report(client, 120).record

    record = on_host.run(main)
    [task], [gpu] = record["tasks"], record["gpus"]
    assert 3 * 4 * COUNT <= task["peak"] <= 5 * 4 * COUNT
    assert gpu["with-task"] > 0
    assert gpu["uuid"].startswith("MIG-") or gpu["with-kernel"] > 0
