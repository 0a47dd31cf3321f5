import os
import sys

import pytest

from dask_gpusetup import visible_devices
from dask_gpusetup.testing import SimulatedGPU
from dask_gpusetup.testing._call import call_in_process
from dask_gpusetup.testing._machine import MACHINE_VARIABLE
from tests.recipes.pages import check_page, page_of
from tests.simulator.netns import loopback_only

_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# Below pytest's limit, so that the page's processes are ended and its output is shown.
_TIMEOUT = 540


@pytest.fixture(params=["simulator", pytest.param("host", marks=pytest.mark.gpu)])
def run_page(request, monkeypatch, tmp_path):
    """Call ``check(page)`` in a fresh process, with the page of the test's module.

    It runs on that many simulated ``gpus``, and again on up to as many real ones.
    """
    simulated = request.param == "simulator"
    if not simulated and MACHINE_VARIABLE in os.environ:
        pytest.skip("needs kernels or RMM's allocators, which the simulator lacks")
    monkeypatch.chdir(tmp_path)

    def run(check, gpus, at_least=1, memory="1GiB"):
        # A page's dashboard listens on every address, and so does UCXX.
        env, python = dict(_ON_LOOPBACK), loopback_only([sys.executable])
        if simulated:
            request.getfixturevalue("simulate_gpus")([SimulatedGPU(memory)] * gpus)
        else:
            uuids = [device.uuid for device in visible_devices()[:gpus]]
            if (gpus := len(uuids)) < at_least:
                pytest.skip(f"needs {at_least} GPUs")
            env["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
        arguments = check, page_of(request.path), simulated, gpus
        call_in_process(check_page, arguments, env, _TIMEOUT, python)

    return run
