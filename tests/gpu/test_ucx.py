"""Device memory over ucx://, and pools beside dask-cuda's. Both need the runtime."""

import importlib
import sys

import pytest
from distributed import Client

from dask_gpusetup import local_cluster, visible_devices
from dask_gpusetup.testing._call import call_in_process
from tests.harness import MiB
from tests.launch.observe import LOCAL, piece
from tests.simulator.calls import require
from tests.simulator.netns import loopback_only

pytestmark = pytest.mark.gpu


@pytest.fixture
def isolated():
    """As ``on_host``, in a namespace: UCXX listens on every address that it has."""
    python = loopback_only([sys.executable])
    return lambda function, *args: call_in_process(function, args, {}, 900, python)


def _pattern():
    return bytes(range(256)) * (64 * MiB // 256)


def _make():
    import rmm

    return rmm.DeviceBuffer.to_device(_pattern())


def _arrived_on_device(buffer):
    return (
        hasattr(buffer, "__cuda_array_interface__") and buffer.tobytes() == _pattern()
    )


@pytest.mark.parametrize(
    ("options", "transport"),
    [
        ({"protocol": "ucx"}, "cuda_copy"),
        ({"enable_tcp_over_ucx": True}, "cuda_copy"),
        ({"enable_nvlink": True}, "cuda_ipc"),
    ],
)
def test_device_memory_crosses_between_workers(isolated, options, transport):
    require("rmm", "distributed_ucxx")
    per_gpu = 1 if len(visible_devices()) > 1 else 2

    def check():
        sizes = {"n_workers": 2, "workers_per_gpu": per_gpu, "rmm_pool_size": "512MiB"}
        with (
            local_cluster(**options, **sizes, **LOCAL) as cluster,
            Client(cluster) as client,
        ):
            one, other = client.nthreads()
            sent = client.submit(_make, workers=[one])
            assert client.submit(_arrived_on_device, sent, workers=[other]).result()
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

        layer, found = rmm.mr.get_current_device_resource(), []
        while layer is not None:
            name = type(layer).__name__
            if name not in (
                "LimitingResourceAdaptor",
                "FailureCallbackResourceAdaptor",
            ):
                found.append((name, getattr(layer, "pool_size", lambda: None)()))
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
