"""``dask gpusetup plan --for``, on this host, which needs no GPU for it."""

import re
import sys

import pytest
import yaml
from click.testing import CliRunner

from dask_gpusetup import GPUSetup, RMMPool
from dask_gpusetup.cli import gpusetup
from tests.managers.rendering import CLUSTERS, setup_in
from tests.servers.host import need_package

PACKAGES = {
    **dict.fromkeys(CLUSTERS, "dask_jobqueue"),
    "kubernetes": "dask_kubernetes",
    "ec2": "dask_cloudprovider",
}
REQUESTS = {
    "slurm": "#SBATCH --gres=gpu:4",
    "pbs": ":mem=65536MB:ngpus=4",
    "lsf": '#BSUB -gpu "num=4',
    "sge": "#$ -l gpu=4",
    "htcondor": "request_gpus = 4",
    "kubernetes": "nvidia.com/gpu: '4'",
    "helm": "nvidia.com/gpu: '4'",
    "gateway": "c.ClusterConfig.worker_cmd = ['dask', 'worker', '--preload-nanny=",
    "yarn": "gpus: 4",
    "gcp": "worker_ngpus: 4",
    "ec2": "worker_instance_type: g5.12xlarge",
}


def plan(manager, *flags):
    if module := PACKAGES.get(manager):
        need_package(module, module.replace("_", "-"))
    return CliRunner().invoke(gpusetup, ["plan", "--for", manager, *flags])


@pytest.mark.parametrize("manager", REQUESTS)
def test_each_target_has_the_gpus_and_the_setup(manager):
    done = plan(manager, "--gpus", "4", "--rmm-pool-size", "0.5")
    assert done.exit_code == 0, done.output
    assert REQUESTS[manager] in done.stdout
    [word] = set(re.findall(r"\bv1\.[\w-]+", done.stdout))
    found = setup_in({"GPUSETUP_SETTINGS": word})
    assert found == GPUSetup.from_profile() | RMMPool(0.5)


@pytest.mark.parametrize("system", CLUSTERS)
def test_a_job_script_can_be_submitted_twice(system):
    script = plan(system, "--scheduler", "tcp://127.0.0.1:8786").stdout
    assert "dask worker tcp://127.0.0.1:8786 --nthreads" in script
    assert "NAME" not in script


def test_the_charts_scheduler_runs_the_workers_image():
    values = yaml.safe_load(plan("helm", "--image", "host:5000/own:1").stdout)
    for role in ("scheduler", "worker"):
        image = values[role]["image"]
        assert (image["repository"], image["tag"]) == ("host:5000/own", "1")


@pytest.mark.parametrize(
    ("manager", "module", "package"),
    [
        ("pbs", "dask_jobqueue", "dask-jobqueue"),
        ("kubernetes", "dask_kubernetes.operator", "dask-kubernetes"),
        ("ec2", "dask_cloudprovider.generic.vmcluster", "dask-cloudprovider"),
    ],
)
def test_a_missing_package_is_named(monkeypatch, manager, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    done = CliRunner().invoke(gpusetup, ["plan", "--for", manager])
    assert done.exit_code == 1
    assert f"pip install {package}" in done.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("slurm --mig 1g.5gb", "--mig means nothing for slurm"),
        ("slurm --scheduler a;b", "--scheduler 'a;b' is not like"),
        ("slurm --json", "Drop --json"),
        ("yarn --memory 64", "--memory '64' is not a size"),
        ("kubernetes --name My_Name", "--name='My_Name' is not a Kubernetes name"),
        ("ec2 --gpus 3", "--machine-type"),
    ],
)
def test_bad_flags_are_refused(arguments, message):
    done = plan(*arguments.split())
    assert (done.exit_code, done.stdout) == (1, "")
    assert message in done.output
