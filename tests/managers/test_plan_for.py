"""``dask gpusetup plan --for``, on this host, which needs no GPU for it."""

import importlib
import os
import re
import shlex
import subprocess
import sys

import dask
import pytest
import yaml
from click.testing import CliRunner

from dask_gpusetup import DeviceAssignment, GPUSetup, RMMPool
from dask_gpusetup.cli import gpusetup
from tests.managers.rendering import (
    CLUSTERS,
    chart_workers,
    job_command,
    on_gpus,
    setup_in,
    write_tools,
)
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


def variables_in(text):
    """The set-up's variables, as a person reads them in any of the formats."""
    text = re.sub("# The encoded.*", "", text)
    return dict(re.findall(r"(\w*GPUSETUP_\w+)\W+(?:value: '?)?([\w.,-]+)", text))


@pytest.mark.parametrize("manager", REQUESTS)
def test_each_target_has_the_gpus_and_the_setup(manager):
    done = plan(manager, "--gpus", "4", "--rmm-pool-size", "0.5")
    assert done.exit_code == 0, done.output
    assert REQUESTS[manager] in done.stdout
    assert "v1." not in done.stdout
    assert variables_in(done.stdout)["DASK_GPUSETUP__RMM_POOL__SIZE"] == "0.5"
    found = setup_in(variables_in(done.stdout))
    assert found == on_gpus(GPUSetup.from_profile() | RMMPool(0.5))


@pytest.mark.parametrize("manager", REQUESTS)
def test_what_cannot_be_written_plainly_has_a_comment(manager):
    text = plan(manager, "--rmm-log-directory", "$(id)\n'").stdout
    comment = (
        r"""# The encoded settings hold: {"rmm-pool": {"log-directory": "$(id)\n'"}}"""
    )
    lines = [line.strip() for line in text.splitlines()]
    assert ",v1." in lines[lines.index(comment) + 1]
    assert lines.count(comment) == text.count(",v1.")
    assert setup_in(variables_in(text)).get(RMMPool).log_directory == "$(id)\n'"
    if manager == "gateway":
        compile(text, "config", "exec")
    elif manager not in CLUSTERS:
        assert "encoded settings" not in str(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("system", "directive", "lines"),
    [
        ("slurm", "-C big", ["-t 26:00:30", "-A a@b", "--array=1-3", "-C big"]),
        ("pbs", "-l a=1", ["-l walltime=26:00:30", "-A a@b", "-J 1-3", "-l a=1"]),
        ("lsf", "-R a", ["-W 26:01", '-P "a@b"', '-J "dask-worker[1-3]"', "-R a"]),
        ("sge", "-pe smp 4", ["-l h_rt=26:00:30", "-P a@b", "-t 1-3", "-pe smp 4"]),
        (
            "htcondor",
            "request_a=1",
            [
                *("allowed_execute_duration = 93630", "accounting_group = a@b"),
                *("Queue 3", "request_a = 1"),
            ],
        ),
    ],
)
def test_a_job_has_what_its_site_asks_for(system, directive, lines):
    flags = [
        "--walltime",
        "1-02:00:30",
        "--account",
        "a@b",
        "--jobs",
        "3",
        "--resources",
        "A=2",
    ]
    script = plan(system, *flags, "--directive", directive).stdout
    found = [re.sub(r"^#\S+ ", "", line) for line in script.splitlines()]
    assert set(lines) <= set(found)
    assert script.count("#BSUB -J") <= 1
    assert """EXTRA='{"A":2.0}'""" in job_command(script)[-1]


@pytest.mark.parametrize(
    ("system", "submit", "directive"),
    [
        ("slurm", "sbatch", "--gpus=1"),
        ("pbs", "qsub", "-l ngpus=1"),
        ("lsf", "bsub", '-gpu "num=1"'),
        ("sge", "qsub", "-l gpu=1"),
    ],
)
def test_a_cpu_group_is_submitted_beside_the_gpus(tmp_path, system, submit, directive):
    flags = [
        "--queue",
        "big",
        "--cpu-jobs",
        "5",
        "--cpu-queue",
        "small",
        "--require-gpu",
    ]
    trap = "-x '$(touch ran)' `touch ran` \\"
    text = plan(system, *flags, "--directive", directive, "--directive", trap).stdout
    write_tools(tmp_path, **{submit: "#!/bin/sh\ncat\nprintf '\\0'\n"})
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output("sh", input=text, text=True, env=env, cwd=tmp_path)
    gpu, cpu, _ = output.split("\0")
    assert all(trap in script for script in (gpu, cpu))
    assert not (tmp_path / "ran").exists()
    for word in (directive, " big", "REQUIRE_GPU"):
        assert (word in gpu, word in cpu) == (True, False)
    for word in ("1-5", " small", "DEVICES='[]'"):
        assert (word in gpu, word in cpu) == (False, True)


def test_htcondor_queues_the_cpu_jobs_before_it_asks_for_gpus():
    cpu, gpu = plan("htcondor", "--cpu-jobs", "5").stdout.split("Queue 5\n")
    assert ("request_gpus" in cpu, "request_gpus" in gpu) == (False, True)
    assert gpu.endswith("Queue\n")


def test_pods_have_what_their_site_asks_for():
    flags = [
        "--replicas",
        "3",
        "--cpu-replicas",
        "5",
        "--limit",
        "rdma/hca=1",
        "--pods-per-gpu",
        "2",
    ]
    flags += ["--gpu-type", "nvidia-l4", "--node-selector", "pool=on", "--image", "a:1"]
    done = plan("kubernetes", *flags)
    assert "If the Pods stay Pending" in done.stderr
    parts = [made["spec"]["worker"] for made in yaml.safe_load_all(done.stdout)]
    assert [part["replicas"] for part in parts] == [3, 5]
    values = yaml.safe_load(plan("helm", *flags).stdout)
    groups = [*values["additional_worker_groups"], values["worker"]]
    assert [group["replicas"] for group in groups] == [3, 5]
    for gpu, cpu in ([p["spec"] for p in parts], chart_workers(values, "dask")[::-1]):
        assert (gpu["nodeSelector"]["pool"], cpu.get("nodeSelector")) == ("on", None)
        gpu, cpu = gpu["containers"][0], cpu["containers"][0]
        assert cpu["resources"]["limits"] == {"memory": "16384Mi"}
        assert {"rdma/hca", "nvidia.com/gpu"} < gpu["resources"]["limits"].keys()
        assert setup_in(gpu["env"]).get(DeviceAssignment).workers_per_gpu == 2
        assert setup_in(cpu["env"]).get(DeviceAssignment).devices == ()


def test_yarn_and_the_clouds_take_the_number_of_jobs():
    text = plan("yarn", "--jobs", "3", "--cpu-jobs", "5").stdout
    services = yaml.safe_load(text)["services"]
    workers = [services[name] for name in ("dask.worker", "dask.cpu-worker")]
    sizes = [(each["instances"], each["resources"]["gpus"]) for each in workers]
    assert sizes == [(3, 1), (5, 0)]
    for cloud, key in (("gcp", "source_image"), ("ec2", "ami")):
        options = yaml.safe_load(plan(cloud, "--jobs", "3").stdout)
        assert options["n_workers"] == 3
        assert re.search(r"ubuntu.*22\.?04", options[key])


def test_nvlink_is_rendered_for_a_scheduler_on_ucx():
    done = plan("slurm", "--enable-nvlink", "--scheduler", "ucx://a:1")
    assert (done.exit_code, done.stderr) == (0, "")
    assert "Unless the scheduler is on UCX" in plan("slurm", "--enable-nvlink").stderr


@pytest.mark.parametrize(
    "flag",
    [
        "--memory",
        "--queue",
        "--gpus",
        "--walltime",
        "--rmm-pool-size",
        "--devices",
        "--gpu-profile",
    ],
)
@pytest.mark.parametrize("unit", ["$", "it's ", "0, "])
def test_an_error_quotes_only_the_start_of_a_long_value(flag, unit):
    done = plan("slurm", flag, unit * 20_000)
    assert done.exit_code
    assert unit * 3 in done.stderr
    assert len(done.stderr) < 500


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
        ("slurm --memory 1e400GB", "--memory '1e400GB' is not a size"),
        ("helm --memory nanGB", "--memory 'nanGB' is not a size"),
        ("slurm --walltime 30", "not a clear length of time"),
        ("lsf --walltime 1:30", "not a clear length of time"),
        ("pbs --walltime 1e400h", "not a clear length of time"),
        ("slurm --account 'a b'", "--account='a b' is not one word"),
        ("slurm --directive '-C a\nid'", "is not one line"),
        ("htcondor --directive queue", "is not one line"),
        ("slurm --resources A", "--resources 'A' is not like"),
        ("slurm --resources A=much", "ResourceTags"),
        ("slurm --cpu-queue a", "Add --cpu-jobs"),
        ("slurm --gpus 0 --cpu-jobs 1", "Use --jobs alone"),
        ("helm --walltime 1h", "--walltime means nothing for helm"),
        ("helm --limit a=b", "not a quantity"),
        ("yarn --no-request-gpus", "--no-request-gpus means nothing"),
        ("gcp --image 'a;id'", "--image='a;id' is not one word"),
        ("slurm --enable-nvlink --scheduler tcp://a:1", "asks for UCX transports"),
        ("sge --enable-infiniband --scheduler a:1", "asks for UCX transports"),
        *(
            (f"{manager} --enable-nvlink", "asks for UCX transports")
            for manager in sorted(REQUESTS.keys() - CLUSTERS)
        ),
        (f"ec2 --rmm-log-directory {'a' * 2000}", "EC2 takes 16384"),
        ("ec2 --gpus 3", "--machine-type"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_flags_are_refused(arguments, message):
    done = plan(*shlex.split(arguments))
    assert (done.exit_code, done.stdout) == (1, "")
    assert message in done.output


@pytest.mark.parametrize(
    ("manager", "flag"),
    [
        ("slurm", "--directive=--gres=gpu:2"),
        ("sge", "--directive=-l gpu_card=2"),
        ("htcondor", "--directive=request_gpus=2"),
        ("kubernetes", "--limit=nvidia.com/gpu=2"),
        ("helm", "--limit=nvidia.com/gpu=2"),
    ],
)
def test_an_own_request_for_gpus_sizes_the_job(manager, flag):
    done = plan(manager, flag)
    assert done.exit_code == 0, done.output
    assert "--nworkers=2" in done.stdout
    assert done.stdout == plan(manager, flag, "--gpus=2").stdout
    assert "contradicts the 2" in plan(manager, flag, "--gpus=1").stderr


@pytest.mark.parametrize(
    ("shebang", "flags", "shell"),
    [
        ("#!/usr/bin/env bash", [], "/bin/bash"),
        ("#!/shared/bin/zsh -l", [], "/shared/bin/zsh"),
        ("#!/usr/bin/env bash", ["--directive=-S /bin/ksh"], "/bin/ksh"),
    ],
)
def test_grid_engine_is_told_the_scripts_shell(shebang, flags, shell):
    need_package("dask_jobqueue", "dask-jobqueue")
    importlib.import_module("dask_jobqueue")  # Its defaults must outlast the block.
    with dask.config.set({"jobqueue.sge.shebang": shebang}):
        assert re.findall(r"#\$ -S (.*)", plan("sge", *flags).stdout) == [shell]
