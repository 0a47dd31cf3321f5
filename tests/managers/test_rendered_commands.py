"""Managers that have no server here: what they would run, run as local processes."""

import os
import sys
from pathlib import Path

import dask
import pytest
from distributed import Client, Security

from dask_gpusetup import deploy
from tests.managers import rendering
from tests.managers.evidence import AWKWARD, SETUP, check, gather
from tests.servers.host import add_name, listens, need_package, start, wait_for
from tests.servers.node import gpus_of, run_container

pytestmark = pytest.mark.slow


def _job_scripts(scripts, visible):
    with rendering.scheduler_client() as client:
        hidden = {"CUDA_VISIBLE_DEVICES": ""}
        failing = start("none", *rendering.job_command(scripts["pbs"]), env=hidden)
        assert failing.process.wait() == 1
        assert "a GPU is required, and none" in failing.output.splitlines()[-1]
        jobs = [
            start(
                name, *rendering.job_command(script), env={"CUDA_VISIBLE_DEVICES": gpu}
            )
            for (name, script), gpu in zip(scripts.items(), visible, strict=True)
        ]
        return gather(client, len(jobs), *jobs)


def test_job_scripts_start_workers_on_the_gpus_they_are_given_or_fail(host, simulator):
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
    with rendering.scheduler_client() as client:
        commands = []
        for number, pod in enumerate(pods):
            [container] = pod["containers"]
            given, uuids = uuids[: gpus_of(container)], uuids[gpus_of(container) :]
            commands.append(run_container(f"pod-{number}", container, given))
        return gather(client, count, *commands)


def test_helm_values_yield_gpu_workers_and_a_cpu_group(host, simulator):
    own = {"worker": {"resources": {"limits": {"cpu": 4, "memory": "2Gi"}}}}
    # As from values that were written by hand. The preload then runs twice.
    own["worker"]["extraArgs"] = ["--preload-nanny", "dask_gpusetup"]
    values = deploy.helm.values(SETUP, own, release="mine", gpus=2)
    values = deploy.helm.with_group(SETUP, values, "cpu", gpus=0)
    found = host.run(_pods, rendering.chart_workers(values, "mine"), simulator.uuids, 3)
    check(found, simulator.uuids[:2], cpu_workers=1)
    sizes = sorted((worker["threads"], worker["memory"]) for worker in found["workers"])
    assert sizes == [(1, 2**30), (1, 2**30), (4, 2**31)]


def _machines(options, gpus):
    # TLS is dask-cloudprovider's default, and its keys travel in Dask's config.
    security = Security.temporary()
    tls = {"ca-file": security.tls_ca_file}
    for role in ("scheduler", "worker", "client"):
        keys = security.get_tls_config_for_role(role)
        tls[role] = {"key": keys["key"], "cert": keys["cert"]}
    comm = {"default-scheme": "tls", "require-encryption": True, "tls": tls}
    dask.config.update(dask.config.config, {"distributed": {"comm": comm}})

    nvidia_smi = '#!/bin/sh\ntest -n "$MACHINE_GPUS"\n'
    tools = {"docker": rendering.DOCKER, "nvidia-smi": nvidia_smi}
    rendering.write_tools(Path.cwd(), **tools)
    env = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    commands = []
    for role, visible in (("scheduler", ""), ("worker", gpus)):
        # EC2Cluster takes no machine for a GPU machine when the two types differ.
        text = rendering.cloud_init(options, role, bool(options.get(f"{role}_ngpus")))
        line = rendering.docker_line(text)
        commands += [start(role, "sh", "-c", line, env=env | {"MACHINE_GPUS": visible})]
    wait_for(lambda: listens(8786), "the scheduler", *commands)
    with Client("tls://127.0.0.1:8786", security=security, timeout=120) as client:
        return gather(client, 2, *commands), text


@pytest.mark.parametrize("cloud", ["gcp", "ec2"])
def test_cloud_init_starts_a_worker_for_each_gpu(host, simulator, cloud):
    own = {"env_vars": {"OWN": "kept"}, "worker_options": {"resources": {"OWN": 1}}}
    need_package("dask_cloudprovider", "dask-cloudprovider")
    if cloud == "gcp":
        make = deploy.cloudprovider.gcp_options
        own |= {"source_image": "own", "gpus": 2, "worker_gpu_type": "nvidia-tesla-t4"}
    else:
        make = deploy.cloudprovider.ec2_options
        own |= {
            "ami": "own",
            "instance_type": "m5.large",
            "worker_instance_type": "g5.12xlarge",
        }
    with pytest.warns(UserWarning, match="scheduler's machine has no GPU"):
        options = make(SETUP, **own)
    found, cloud_init = host.run(_machines, options, "2,3")
    assert "ubuntu-drivers install" in cloud_init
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
    # As on Python 3.12 or later without setuptools.
    (host.directory / "distutils.py").write_text("raise ModuleNotFoundError")
    path = f"{host.directory}:{os.environ.get('PYTHONPATH', '')}"
    application = deploy.yarn.application(
        SETUP,
        gpus=2,
        memory="2GiB",
        scheduler_gpus=1,
        python=sys.executable,
        env={"OWN": "kept", "PYTHONPATH": path, "SETUPTOOLS_USE_DISTUTILS": "stdlib"},
        worker_args=["--local-directory", AWKWARD],
    )
    found = host.run(_containers, application, simulator.uuids)
    workers = check(found, simulator.uuids[1:3])
    assert {w["name"] for w in workers} == {"dask.worker_0-0", "dask.worker_0-1"}
    assert {(w["memory"], w["env"]["OWN"]) for w in workers} == {(2**30, "kept")}
    assert (host.directory / "dask.worker_0" / AWKWARD).is_dir()
