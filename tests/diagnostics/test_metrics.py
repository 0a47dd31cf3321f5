"""What a worker tells Prometheus, NVTX, its log, and Dask's own GPU and RMM plots."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dask_gpusetup import GPUSetup, report
from dask_gpusetup.testing import SimulatedGPU
from tests.diagnostics.commands import AWKWARD, fetch
from tests.harness import PRELOAD, MiB, wait_until
from tests.on_worker import UPSTREAM


def scrape(cluster, address):
    """Each sample's labels and value, by its name."""
    ports = cluster.client.run(lambda dask_worker: dask_worker.http_server.port)
    found = {}
    for family in text_string_to_metric_families(fetch(ports[address], "metrics")):
        for sample in family.samples:
            found.setdefault(sample.name, []).append((sample.labels, sample.value))
    return found


def device_array(seed):
    from numba import cuda

    return cuda.device_array(4 * MiB, dtype="u1")


def note_nvtx_ranges(dask_worker):
    """Only a profiler can read ranges back, so note them on their way to it."""
    import nvtx

    class Noted(nvtx.annotate):
        def __init__(self, message=None, color=None, domain=None, **options):
            super().__init__(message, color, domain, **options)
            dask_worker.nvtx_ranges.append((domain, message))

    dask_worker.nvtx_ranges, nvtx.annotate = [], Noted


def test_the_log_metrics_and_nvtx_follow_a_worker_that_spills(simulator, cluster):
    flags = ("--devices", "3", "--device-memory-limit", "9MiB", "--name", AWKWARD)
    command = cluster.worker(*PRELOAD, *flags, env={"GPUSETUP_GROUP": "a\nb"})
    [address] = cluster.wait_for(1)
    [line] = [x for x in command.output.splitlines() if "worker.gpusetup" in x]
    assert f"has GPU 3 ({simulator.uuids[3]}), NVIDIA H100" in line
    assert f"SpillPolicy(device_limit={9 * MiB})" in line

    cluster.client.run(note_nvtx_ranges)
    arrays = cluster.client.map(device_array, range(5))
    wait_until(lambda: all(array.status == "finished" for array in arrays))
    # Spills end in the background, after their tasks.
    settled = {"device": 8 * MiB, "host": 12 * MiB, "disk": 0}
    wait_until(lambda: report(cluster.client, 120).workers[0]["memory"] == settled)

    found = scrape(cluster, address)
    assert "dask_worker_tasks" in found
    [(labels, _)] = found["dask_gpusetup_worker_info"]
    assert (labels["worker"], labels["group"]) == (AWKWARD, "a\nb")
    assert (labels["gpu"], labels["uuid"]) == ("3", simulator.uuids[3])
    assert found["dask_gpusetup_slot_bytes"] == [({}, 1024 * MiB)]
    assert found["dask_gpusetup_device_limit_bytes"] == [({}, 9 * MiB)]
    tiers = {labels["tier"]: n for labels, n in found["dask_gpusetup_data_bytes"]}
    assert tiers == settled
    assert ({"direction": "spill"}, 3) in found["dask_gpusetup_spill_copies_total"]
    assert ({"direction": "spill"}, 12 * MiB) in found[
        "dask_gpusetup_spill_bytes_total"
    ]

    ranges = cluster.client.run(lambda dask_worker: dask_worker.nvtx_ranges)[address]
    assert ranges.count(("dask_gpusetup", "spill")) == 3

    [worker] = report(cluster.client, 120).workers
    assert worker["memory"] == tiers
    assert worker["spill"]["spill"]["bytes"] == 12 * MiB
    state = cluster.scheduler.workers[address]
    wait_until(lambda: state.metrics["gpusetup"]["memory"] == tiers)
    assert state.metrics["gpusetup"]["limit"] == 9 * MiB


@pytest.mark.parametrize("route", ["preload", "worker class", "plugin"])
def test_every_route_shows_the_real_gpu(simulate_gpus, cluster, tmp_path, route):
    from distributed.dashboard.components.nvml import GPUCurrentLoad
    from distributed.dashboard.components.rmm import RMMMemoryUsage

    sim = simulate_gpus([SimulatedGPU(), SimulatedGPU("2GiB", name="NVIDIA L4")])
    settings = {
        "device-assignment": {"devices": [1]},
        "rmm-pool": {"size": "256MiB", "upstream": UPSTREAM, "libraries": []},
    }
    (tmp_path / "profile.yaml").write_text(json.dumps(settings))
    env = {"DASK_GPUSETUP__PROFILE": str(tmp_path / "profile.yaml")}
    flags = {
        "preload": PRELOAD,
        "worker class": ("--worker-class", "dask_gpusetup.make_worker"),
        "plugin": (),
    }
    cluster.worker(*flags[route], env=env)
    [address] = cluster.wait_for(1)
    if route == "plugin":
        assert "dask_gpusetup_worker_info" not in scrape(cluster, address)
        cluster.client.register_plugin(GPUSetup.from_config(settings))

    found = scrape(cluster, address)
    assert found["dask_gpusetup_worker_info"][0][0]["model"] == "NVIDIA L4"
    assert found["dask_gpusetup_pool_reserved_bytes"] == [({}, 256 * MiB)]
    in_force = {labels["piece"] for labels, _ in found["dask_gpusetup_piece_in_force"]}
    assert {"cuda-context", "rmm-pool"} <= in_force

    gpu, rmm = GPUCurrentLoad(cluster.scheduler), RMMMemoryUsage(cluster.scheduler)

    def plotted():
        gpu.update()
        rmm.update()
        data = rmm.source.data
        return (
            list(gpu.source.data["memory"]),
            gpu.memory_figure.x_range.end,
            [data[name][0] for name in ("rmm_total", "gpu_used", "gpu_total")],
        )

    used = sim.used_memory(1)
    assert used >= 256 * MiB > sim.used_memory(0)
    wait_until(lambda: plotted() == ([used], 2048 * MiB, [256 * MiB, used, 2048 * MiB]))
    assert cluster.scheduler.workers[address].extra["gpu"]["name"] == "NVIDIA L4"


def test_a_cpu_worker_on_a_gpu_host_is_in_no_gpu_plot(simulator, cluster):
    cluster.worker(*PRELOAD, "--gpu-profile", "cpu")
    [address] = cluster.wait_for(1)
    state = cluster.scheduler.workers[address]
    wait_until(lambda: "gpusetup" in state.metrics)
    assert not {"gpu", "gpu_memory_used"} & {*state.metrics, *state.extra}
    found = scrape(cluster, address)
    assert found["dask_gpusetup_worker_info"][0][0]["uuid"] == ""
    assert "dask_gpusetup_data_bytes" not in found
