"""cuDF's frames between processes, where only one side has cuDF's spilling on."""

import pytest
from distributed import wait

from dask_gpusetup import GPUSetup, SpillPolicy, local_cluster
from tests.harness import LOOPBACK
from tests.simulator.calls import require

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

COLUMNS = {"n": [1, None, 3], "text": ["a", None, ""], "lists": [[1], [], None]}


def manager():
    from cudf.core.buffer.spill_manager import get_global_manager

    return get_global_manager()


def make(spilled=False):
    import cudf

    frame = cudf.DataFrame(COLUMNS)
    if spilled:
        assert manager().spill_device_memory(2**30)
    return frame


def describe(frame):
    """Whether cuDF spills here, the frame's package, and its content."""
    package = type(frame).__module__.partition(".")[0]
    return manager() is not None, package, frame.to_arrow().to_pydict()


@pytest.mark.parametrize("direct", [False, True])
def test_a_client_with_a_gpu_computes_a_frame_where_cudf_spills(on_host, direct):
    require("cudf")

    def main():
        options = {"n_workers": 1, "enable_cudf_spill": True, **LOOPBACK}
        with local_cluster(**options) as cluster, cluster.get_client() as client:
            assert client.submit(lambda: manager() is not None).result()
            return [
                describe(client.gather(client.submit(make, spilled), direct=direct))
                for spilled in (False, True)
            ]

    assert on_host(main) == [(False, "cudf", COLUMNS)] * 2


def test_frames_pass_between_workers_that_differ_in_cudfs_spilling(cluster):
    require("cudf")
    for name, policy in [("on", SpillPolicy(cudf=True)), ("off", SpillPolicy())]:
        env = GPUSetup(policy).worker_options()["env"]
        cluster.worker("--name", name, "--preload", "dask_gpusetup", env=env)
    cluster.worker("--name", "stock")
    cluster.wait_for(3)
    client = cluster.client
    for sender, spilled, receiver in [
        ("on", False, "off"),
        ("on", True, "off"),
        ("on", True, "stock"),
        ("off", False, "on"),
    ]:
        frame = client.submit(make, spilled, workers=[sender], pure=False)
        wait(frame)
        found = client.submit(describe, frame, workers=[receiver]).result(300)
        assert found == (receiver == "on", "cudf", COLUMNS)
