"""What each manager runs, on a host where Dask's GPU monitor would crash a nanny."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest
from distributed import Client, Nanny, Scheduler, SpecCluster

from dask_gpusetup import deploy
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import LOOPBACK, wait_until
from tests.managers import rendering
from tests.managers.evidence import SETUP
from tests.on_worker import driver_uuid

pytestmark = pytest.mark.slow

FLAGS = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
MODULE = [sys.executable, "-m", "distributed.cli.dask_worker"]


class OwnNanny(Nanny):
    pass


def job(address, **own):
    script = rendering.job_script(
        SETUP, "slurm", address, worker_extra_args=FLAGS, **own
    )
    return rendering.job_command(script), {}


def cpu_job(address):
    return job(address, gpus=0)


def job_without_nanny(address):
    return job(address, nanny=False)


def dask_spec(address, options):
    """As SSHCluster and dask-cloudprovider run it."""
    spec = {"cls": options["worker_class"], "opts": options["worker_options"]}
    spec["opts"].pop("n_workers", None)
    command = [sys.executable, "-m", "distributed.cli.dask_spec", address]
    return [*command, "--spec", json.dumps(spec)], options.get("env_vars")


def ssh(address):
    own = {"worker_options": LOOPBACK, "worker_class": f"{__name__}.OwnNanny"}
    return dask_spec(address, deploy.ssh.options(SETUP, **own))


def cloud(address):
    own = {"instance_type": "g5.xlarge", "worker_options": LOOPBACK}
    return dask_spec(address, deploy.cloudprovider.ec2_options(SETUP, **own))


def rank(address):
    own = {"worker_options": LOOPBACK, "worker_class": "distributed.Nanny"}
    return dask_spec(address, deploy.mpi.options(SETUP, **own))


def gateway(address):
    options = deploy.gateway.options(SETUP, gpus=0, worker_cmd=MODULE)
    return [*options["worker_cmd"], address, *FLAGS], options["environment"]


def pod(address):
    own = rendering.dask_cluster(command=MODULE, args=[address, *FLAGS])
    made = deploy.kubernetes.worker_spec(SETUP, own["spec"]["worker"])
    return run_as_pod(made["spec"]["containers"][0])


def run_as_pod(container):
    env = {entry["name"]: entry["value"] for entry in container.get("env", [])}
    return [*container["command"], *container["args"]], env


@pytest.fixture
def host(request, simulate_gpus):
    """A host with that ``CUDA_VISIBLE_DEVICES``, or a container with a MIG instance."""
    if request.param == "MIG":
        sim = simulate_gpus([SimulatedGPU(mig=["256MiB"], instances_only=True)])
        uuid, env = sim.mig_uuids(0)[0].replace("MIG-", "GPU-"), {}
    else:
        sim = simulate_gpus([SimulatedGPU(uuid=u) for u in ("GPU-aa1", "GPU-bb2")])
        uuid = sim.uuids[1] if request.param == "GPU-bb" else None
        env = {"CUDA_VISIBLE_DEVICES": request.param}
    return SimpleNamespace(simulator=sim, uuid=uuid, env=env)


@pytest.mark.parametrize(
    ("manager", "host"),
    [
        (cpu_job, "NoDevFiles"),
        (job, "GPU-bb"),
        (job, "MIG"),
        (job_without_nanny, "GPU-bb"),
        (ssh, "-1"),
        (cloud, "MIG"),
        (rank, "GPU-bb"),
        (gateway, "NoDevFiles"),
        (pod, "MIG"),
    ],
    indirect=["host"],
)
def test_the_worker_starts_on_the_right_gpu(host, cluster, manager):
    argv, env = manager(cluster.address)
    cluster.run(*argv, env=host.env | (env or {}))
    (address,) = cluster.wait_for(1)
    assert cluster.client.run(driver_uuid) == {address: host.uuid}


@pytest.mark.parametrize("host", ["GPU-bb"], indirect=True)
def test_a_spec_cluster_starts(host):
    def main():
        options = deploy.spec.options(SETUP, worker={"options": LOOPBACK})
        scheduler = {"cls": Scheduler, "options": LOOPBACK}
        with SpecCluster(scheduler=scheduler, **options) as ours, Client(ours) as c:
            return list(c.run(driver_uuid).values())

    assert host.simulator.run(main, env=host.env) == [host.uuid]


@pytest.mark.parametrize("host", ["NoDevFiles"], indirect=True)
def test_the_schedulers_rank_starts(host):
    async def main():
        deploy.mpi.options(SETUP)
        async with Scheduler(**LOOPBACK) as scheduler:
            return scheduler.status.name

    assert host.simulator.run(lambda: asyncio.run(main()), env=host.env) == "running"


def scheduler_pod(flags):
    own = rendering.dask_cluster()
    container = {"command": [sys.executable, "-m", "dask", "scheduler"], "args": flags}
    own["spec"]["scheduler"]["spec"]["containers"] = [container]
    made = deploy.kubernetes.cluster_spec(SETUP, own, mig="1g.5gb", scheduler_gpus=1)
    return run_as_pod(made["spec"]["scheduler"]["spec"]["containers"][0])


def gateway_scheduler(flags):
    options = deploy.gateway.options(SETUP)
    argv = [sys.executable, "-m", *options["scheduler_cmd"], *flags]
    return argv, options["environment"]


def yarn_scheduler(flags):
    made = deploy.yarn.application(SETUP, memory="1GiB", python=sys.executable)
    service = made["services"]["dask.scheduler"]
    [line] = [own for own in service["script"].splitlines() if "dask scheduler" in own]
    return [*line.partition(" --")[0].split(), *flags], service["env"]


@pytest.mark.parametrize(
    ("manager", "host"),
    [
        (scheduler_pod, "MIG"),
        (gateway_scheduler, "NoDevFiles"),
        (yarn_scheduler, "MIG"),
    ],
    indirect=["host"],
)
def test_the_scheduler_starts(host, cluster, tmp_path, manager):
    argv, env = manager([*FLAGS, "--port=0", "--scheduler-file=up.json"])
    scheduler = cluster.run(*argv, env=host.env | env)
    up = tmp_path / "up.json"
    wait_until(lambda: up.exists() or scheduler.process.poll(), "the scheduler")
    assert up.exists(), scheduler.output
