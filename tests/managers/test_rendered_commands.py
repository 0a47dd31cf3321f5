"""Managers that have no server here: what they would run, run as local processes."""

import asyncio
import os
import sys
from pathlib import Path

import pytest
from distributed import Client

from dask_gpusetup import deploy
from tests.managers import rendering
from tests.managers.evidence import AWKWARD, SETUP, check, gather
from tests.servers.host import add_name, listens, need_package, start, wait_for
from tests.servers.node import gpus_of, run_container

pytestmark = pytest.mark.slow

SCHEDULER = "tcp://127.0.0.1:8786"
SAMPLES = Path(__file__).with_name("samples")
# Only what the cloud-init line asks of it. A container without --gpus sees none.
_DOCKER = """#!/bin/bash
gpus=
while shift; do
    case $1 in
        --gpus=all) gpus=$MACHINE_GPUS ;;
        -e) export "$2"; shift ;;
        -*) ;;
        *) shift; break ;;
    esac
done
CUDA_VISIBLE_DEVICES=$gpus exec "$@"
"""


def _scheduler():
    command = start(
        "scheduler", "dask", "scheduler", "--host=127.0.0.1", "--no-dashboard"
    )
    wait_for(lambda: listens(8786), "the scheduler", command)
    return Client(SCHEDULER, timeout=120)


def _job_scripts(scripts, visible):
    with _scheduler() as client:
        jobs = [
            start(
                name, *rendering.job_command(script), env={"CUDA_VISIBLE_DEVICES": gpu}
            )
            for (name, script), gpu in zip(scripts.items(), visible, strict=True)
        ]
        return gather(client, len(jobs), *jobs)


def test_job_scripts_start_workers_on_the_gpus_that_they_are_given(host, simulator):
    scripts = {
        "pbs": rendering.job_script(SETUP, "pbs"),
        "lsf": rendering.job_script(SETUP, "lsf", nanny=False),
        "sge": rendering.job_script(SETUP, "sge"),
        "htcondor": rendering.job_script(SETUP, "htcondor"),
    }
    # PBS writes UUIDs, LSF indices, and HTCondor the start of a UUID.
    visible = [simulator.uuids[0], "1", "2", simulator.uuids[3][:12]]
    workers = check(host.run(_job_scripts, scripts, visible), simulator.uuids)
    found = {worker["name"]: worker["uuid"] for worker in workers}
    assert found == dict(zip(scripts, simulator.uuids, strict=True))


def _pods(pods, uuids, count):
    add_name("mine-dask-scheduler")
    with _scheduler() as client:
        commands = []
        for number, pod in enumerate(pods):
            [container] = pod["containers"]
            given, uuids = uuids[: gpus_of(container)], uuids[gpus_of(container) :]
            commands.append(run_container(f"pod-{number}", container, given))
        return gather(client, count, *commands)


def test_helm_values_yield_gpu_workers_and_a_cpu_group(host, simulator):
    own = {"worker": {"resources": {"limits": {"cpu": 4, "memory": "2Gi"}}}}
    values = deploy.helm.values(SETUP, own, release="mine", gpus=2)
    values = deploy.helm.with_group(SETUP, values, "cpu", gpus=0)
    found = host.run(_pods, rendering.chart_workers(values, "mine"), simulator.uuids, 3)
    check(found, simulator.uuids[:2], cpu_workers=1)
    sizes = sorted((worker["threads"], worker["memory"]) for worker in found["workers"])
    assert sizes == [(1, 2**30), (1, 2**30), (4, 2**31)]


async def _cloud_inits(cloud, options):
    """Never awaited, the cluster makes no machine."""
    if cloud == "gcp":
        from dask_cloudprovider.gcp import GCPCluster, instances

        # Its constructor would look up credentials.
        instances.GCPCompute = lambda credentials: None
        cluster = GCPCluster(asynchronous=True, projectid="test", **options)
        cluster.scheduler_internal_ip, cluster.scheduler_port = "127.0.0.1", 8786
    else:
        from dask_cloudprovider.aws import EC2Cluster

        cluster = EC2Cluster(asynchronous=True, **options)
    cluster.shutdown_on_close = False
    machines = [
        cluster.scheduler_class(**cluster.scheduler_options),
        cluster.worker_class("tls://127.0.0.1:8786", **cluster.worker_options),
    ]
    types = [getattr(m, "machine_type", None) or m.instance_type for m in machines]
    return cluster.security, types, [*map(cluster.render_process_cloud_init, machines)]


def _machines(cloud, options, gpus):
    security, types, cloud_inits = asyncio.run(_cloud_inits(cloud, options))
    Path("bin").mkdir()
    tools = {"docker": _DOCKER, "nvidia-smi": '#!/bin/sh\ntest -n "$MACHINE_GPUS"\n'}
    for name, text in tools.items():
        Path("bin", name).write_text(text)
        Path("bin", name).chmod(0o755)
    path = f"{Path('bin').absolute()}:{os.environ['PATH']}"
    commands = [
        start(name, "sh", "-c", line, env={"PATH": path, "MACHINE_GPUS": visible})
        for name, line, visible in zip(
            ["scheduler", "workers"],
            map(rendering.docker_line, cloud_inits),
            ["", gpus],
            strict=True,
        )
    ]
    wait_for(lambda: listens(8786), "the scheduler", *commands)
    with Client("tls://127.0.0.1:8786", security=security, timeout=120) as client:
        return gather(client, 2, *commands), types, cloud_inits


@pytest.mark.parametrize("cloud", ["gcp", "ec2"])
def test_cloud_init_starts_a_worker_for_each_gpu(host, simulator, cloud):
    own = {"env_vars": {"OWN": "kept"}, "worker_options": {"resources": {"OWN": 1}}}
    need_package("dask_cloudprovider", "dask-cloudprovider[aws,gcp]")
    if cloud == "gcp":
        need_package("googleapiclient", "dask-cloudprovider[gcp]")
        types, make = ["e2-small", "n1-standard-8"], deploy.cloudprovider.gcp_options
        own |= {"scheduler_machine_type": types[0], "worker_machine_type": types[1]}
        own |= {"gpus": 2, "worker_gpu_type": "nvidia-tesla-t4"}
    else:
        need_package("aiobotocore", "dask-cloudprovider[aws]")
        types, make = ["m5.large", "g5.12xlarge"], deploy.cloudprovider.ec2_options
        own |= {"scheduler_instance_type": types[0], "worker_instance_type": types[1]}
    with pytest.warns(UserWarning, match="scheduler's machine has no GPU"):
        options = make(SETUP, **own)
    found, made, (_, workers) = host.run(_machines, cloud, options, "2,3")
    assert made == types
    assert "ubuntu-drivers install" in workers
    for worker in check(found, simulator.uuids[2:]):
        assert (worker["env"]["OWN"], worker["resources"]["OWN"]) == ("kept", 1)


def _containers(application, uuids):
    import skein

    from tests.servers.skein_master import Master

    master = Master(uuids)
    containers = master.run(skein.ApplicationSpec.from_dict(application))
    address = wait_for(
        lambda: master.values.get("dask.scheduler"), "its address", *containers
    )
    with Client(address.decode(), timeout=120) as client:
        found = gather(client, 2, *containers)
    master.stop()
    return found


def test_yarn_containers_find_their_scheduler(host, simulator):
    need_package("skein", "skein")
    application = deploy.yarn.application(
        SETUP,
        gpus=2,
        memory="2GiB",
        scheduler_gpus=1,
        python=sys.executable,
        env={"OWN": "kept"},
        worker_args=["--local-directory", AWKWARD],
    )
    found = host.run(_containers, application, simulator.uuids)
    workers = check(found, simulator.uuids[1:3])
    assert {w["name"] for w in workers} == {"dask.worker_0-0", "dask.worker_0-1"}
    assert {(w["memory"], w["env"]["OWN"]) for w in workers} == {(2**30, "kept")}
    assert (host.directory / "dask.worker_0" / AWKWARD).is_dir()
