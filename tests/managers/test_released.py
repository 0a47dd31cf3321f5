"""What version 0.1 printed for ``plan --for``, as users have stored it.

Never regenerate the files in ``released/``. They hold `evidence.SETUP`.
"""

import re
from pathlib import Path

import pytest
import yaml

from dask_gpusetup import ConfigError, GPUSetup, RMMPool, UCXConfig, deploy
from tests.managers import rendering
from tests.managers.evidence import SETUP, check, gather
from tests.servers.host import add_name, start
from tests.servers.node import run_container

STORED = {
    path.stem: path.read_text()
    for path in sorted(Path(__file__).with_name("released").iterdir())
}


def _containers(cluster, values):
    pods = [cluster["spec"]["worker"]["spec"], *rendering.chart_workers(values, "mine")]
    return [pod["containers"][0] for pod in pods]


@pytest.mark.parametrize("manager", STORED)
def test_a_stored_word_is_the_whole_setup(manager):
    [word] = re.findall(r"v1\.[\w-]+", STORED[manager])
    ignored = {"DASK_GPUSETUP__RMM_POOL__SIZE": "0.5"}
    assert rendering.setup_in({"GPUSETUP_SETTINGS": word, **ignored}) == SETUP


def test_a_stored_manifest_takes_a_new_setup():
    cluster, values = (yaml.safe_load(STORED[name]) for name in ("kubernetes", "helm"))
    setup = GPUSetup(RMMPool(0.5))
    for container in _containers(
        deploy.kubernetes.cluster_spec(setup, cluster),
        deploy.helm.values(setup, values, release="mine"),
    ):
        assert rendering.setup_in(container["env"]) == rendering.on_gpus(setup)
        assert container["args"].count("--preload-nanny=dask_gpusetup") == 1


def _run(scripts, containers, uuids):
    add_name("mine-dask-scheduler")
    env = {"DASK_SCHEDULER_ADDRESS": rendering.SCHEDULER}
    with rendering.scheduler_client() as client:
        commands = []
        for name, script in scripts.items():
            own = env | {"CUDA_VISIBLE_DEVICES": uuids.pop()}
            commands += [start(name, *rendering.job_command(script), env=own)]
        for number, container in enumerate(containers):
            container["env"] += [{"name": k, "value": v} for k, v in env.items()]
            commands += [run_container(f"pod-{number}", container, [uuids.pop()])]
        return gather(client, 4, *commands)


@pytest.mark.slow
def test_stored_scripts_and_manifests_start_their_workers(host, simulator):
    scripts = {name: STORED[name] for name in ("slurm", "htcondor")}
    pods = _containers(*(yaml.safe_load(STORED[n]) for n in ("kubernetes", "helm")))
    check(host.run(_run, scripts, pods, list(simulator.uuids)), simulator.uuids)


@pytest.mark.parametrize("memory", [0, "0"])
def test_a_job_may_still_have_no_memory_limit(memory):
    slurm = rendering.cluster_class("slurm")
    options = deploy.jobqueue.options(SETUP, slurm, memory=memory, job_mem="0")
    assert (options["memory"], options["job_mem"]) == (memory, "0")


def test_a_pod_may_still_read_its_ucx_address_from_a_config_map():
    source = {"configMapKeyRef": {"name": "dask", "key": "address"}}
    container = {
        "args": ["dask", "worker", "$(ADDRESS)"],
        "env": [{"name": "ADDRESS", "valueFrom": source}],
        "resources": {"limits": {"memory": "8Gi"}},
    }
    setup, worker = (
        SETUP | UCXConfig(nvlink=True),
        {"spec": {"containers": [container]}},
    )
    [made] = deploy.kubernetes.worker_spec(setup, worker)["spec"]["containers"]
    assert rendering.setup_in(made["env"][1:]) == rendering.on_gpus(setup)
    container["args"].pop()
    with pytest.raises(ConfigError, match="the protocol is tcp"):
        deploy.kubernetes.worker_spec(setup, worker)
