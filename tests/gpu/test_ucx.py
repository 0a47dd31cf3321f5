"""Device memory over ucx://, and pools beside dask-cuda's. Both need the runtime."""

import importlib
import sys
from collections import Counter

import pytest
from distributed import Client
from distributed.utils import nbytes

from dask_gpusetup import local_cluster, visible_devices
from dask_gpusetup.spill.array_interface import is_device_frame
from dask_gpusetup.testing._call import call_in_process
from tests.gpu.ramps import MAKE, NBYTES, is_ramp, on_device
from tests.launch.observe import LOCAL, piece
from tests.simulator.calls import require
from tests.simulator.netns import loopback_only

pytestmark = pytest.mark.gpu


@pytest.fixture
def isolated():
    """As ``on_host``, in a namespace: UCXX listens on every address that it has."""
    python = loopback_only([sys.executable])
    return lambda function, *args: call_in_process(function, args, {}, 900, python)


def _record_frames(dask_worker):
    """Count the bytes that the worker hands to UCX, by whether they are on the GPU."""
    from distributed_ucxx import ucxx

    to_frames, sent = ucxx.to_frames, Counter()
    dask_worker.sent_bytes = sent

    async def recording(*args, **options):
        frames = await to_frames(*args, **options)
        for frame in frames:
            sent[is_device_frame(frame)] += nbytes(frame)
        return frames

    ucxx.to_frames = recording


def _arrived_on_device(value):
    return on_device(value) and is_ramp(value, 0)


@pytest.mark.parametrize(
    ("options", "transport"),
    [
        ({"protocol": "ucx"}, "cuda_copy"),
        ({"enable_tcp_over_ucx": True}, "cuda_copy"),
        ({"enable_nvlink": True}, "cuda_ipc"),
    ],
)
@pytest.mark.parametrize("library", ["rmm", "cupy", "cudf"])
def test_device_memory_crosses_between_workers(isolated, options, transport, library):
    require("rmm", "distributed_ucxx", library)
    per_gpu = 1 if len(visible_devices()) > 1 else 2

    def check():
        sizes = {"n_workers": 2, "workers_per_gpu": per_gpu, "rmm_pool_size": "512MiB"}
        with (
            local_cluster(**options, **sizes, **LOCAL) as cluster,
            Client(cluster) as client,
        ):
            one, other = client.nthreads()
            client.run(_record_frames, workers=[one])
            value = client.submit(MAKE[library], 0, workers=[one])
            assert client.submit(_arrived_on_device, value, workers=[other]).result()
            sent = client.run(lambda dask_worker: dask_worker.sent_bytes, workers=[one])
            assert sent[one][True] == NBYTES
            assert sent[one][False] < NBYTES / 2
            return client.run(piece, section="ucx-config")[one]["status"]

    status = isolated(check)
    assert transport in status["transports"]
    if status["warnings"]:
        pytest.skip(f"the transfer worked, but not over NVLink: {status['warnings']}")


@pytest.mark.parametrize(
    "options",
    [
        {"rmm_pool_size": "512MiB", "rmm_maximum_pool_size": "1GiB"},
        {"rmm_pool_size": "256MiB", "rmm_managed_memory": True},
        {"rmm_managed_memory": True},
        {"rmm_async": True},
        {"rmm_track_allocations": True},
    ],
    ids=str,
)
def test_the_same_rmm_keywords_give_the_same_allocator(on_host, options):
    require("rmm", "dask_cuda")

    def allocator():
        import rmm

        ours = rmm.mr.LimitingResourceAdaptor, rmm.mr.FailureCallbackResourceAdaptor
        layer, found = rmm.mr.get_current_device_resource(), []
        while layer is not None:
            if not isinstance(layer, ours):
                size = getattr(layer, "pool_size", lambda: None)()
                found.append((type(layer).__name__, size))
            layer = getattr(layer, "upstream_mr", None)
        return found

    def check(module, name):
        start = getattr(importlib.import_module(module), name)
        with (
            start(n_workers=1, **options, **LOCAL) as cluster,
            Client(cluster) as client,
        ):
            return client.submit(allocator).result()

    assert on_host(check, "dask_gpusetup", "local_cluster") == on_host(
        check, "dask_cuda", "LocalCUDACluster"
    )
