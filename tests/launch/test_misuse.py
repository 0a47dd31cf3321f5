"""Common mistakes with the launchers give workers, or an error that has the fix."""

import asyncio
import sys

import pytest
from distributed import Scheduler

from dask_gpusetup import ConfigError, GPUWorkers, local_cluster
from tests.harness import LOOPBACK, Command

START = "local_cluster(dashboard_address=None, silence_logs=100).close()"


@pytest.mark.parametrize(
    ("script", "fix"),
    [
        (START, 'under `if __name__ == "__main__":`.'),
        (
            f"from numba import cuda\nif __name__ == '__main__': {START}",
            "Each worker imports your script again, so move the line",
        ),
    ],
    ids=["no main guard", "numba"],
)
def test_a_script_fails_with_its_one_fix(simulate_gpus, tmp_path, script, fix):
    if "numba" in script:
        pytest.importorskip("numba_cuda")
    simulate_gpus(2)
    path = tmp_path / "script.py"
    path.write_text(f"from dask_gpusetup import local_cluster\n{script}")
    command = Command([sys.executable, path], tmp_path / "log")
    try:
        assert command.process.wait(90) != 0
    finally:
        command.kill()
    last = [line for line in command.output.splitlines() if "SetupError: " in line][-1]
    assert fix in last
    assert "--preload" not in last


def test_gpu_workers_start_unawaited_or_say_what_to_write(simulate_gpus):
    async def main():
        async with Scheduler(dashboard=False, **LOOPBACK) as scheduler:
            with pytest.raises(ConfigError, match="--worker-port 9000:9007"):
                GPUWorkers(scheduler.address, host="127.0.0.1:9000")
            workers = GPUWorkers(scheduler.address, dashboard=False, **LOOPBACK)
            while not scheduler.running:
                await asyncio.sleep(0.02)
            await workers.close()

    def check():
        with pytest.raises(ConfigError, match=r"`await GPUWorkers\(...\)`"):
            GPUWorkers("tcp://127.0.0.1:1")
        asyncio.run(main())
        with local_cluster(n_workers=0, **LOOPBACK) as first:
            address = first.scheduler_address.removeprefix("tcp://")
        with local_cluster(host=address, dashboard_address=None) as second:
            assert second.scheduler_address == f"tcp://{address}"
            return len(second.workers)

    assert simulate_gpus(1).run(check) == 1


def test_commands_as_dask_cudas_users_write_them(simulate_gpus, cluster):
    simulate_gpus(2)
    python = sys.executable, "-m"
    local = cluster.address, "--host", "127.0.0.1", "--no-dashboard"
    local += "--dashboard-address", "127.0.0.1:0"
    as_class = cluster.worker("--worker-class", "dask_gpusetup.GPUWorkers", nanny=True)
    assert "write --worker-class dask_gpusetup.make_worker" in as_class.failure()
    for module in ("dask_gpusetup", "dask_gpusetup.cli"):
        bare = cluster.run(*python, module, *local)
        assert 'worker_command="dask gpusetup worker"' in bare.failure()
    cluster.run(*python, "dask_gpusetup.cli.worker", *local, "--devices", "1")
    assert len(cluster.wait_for(1)) == 1
