"""From what `deploy` returns to what a machine would be told to run."""

import dataclasses
import os
import re
import subprocess
from types import SimpleNamespace

import dask
import pytest
import yaml
from distributed import Client

from dask_gpusetup import DeviceAssignment, GPUSetup, deploy
from dask_gpusetup.routes.command_line import pieces_from_flags
from dask_gpusetup.settings.variables import is_of_a_setup
from tests.servers.host import listens, need_package, start, wait_for

CLUSTERS = {
    "slurm": "SLURMCluster",
    "pbs": "PBSCluster",
    "lsf": "LSFCluster",
    "sge": "SGECluster",
    "htcondor": "HTCondorCluster",
}
SCHEDULER = "tcp://127.0.0.1:8786"
#: A checkout of the chart ``dask/dask``, for the real ``helm`` to render.
CHART = os.environ.get("DASK_HELM_CHART")
# In place of Python: shows what a worker would have been started with.
PYTHON = """#!/bin/sh
case "$*" in *"kv get"*) exit ;; esac
env -0
printf '\\0'
printf '%s\\0' "$@"
"""
# Only what the cloud-init line asks of Docker. A container without --gpus sees none.
DOCKER = """#!/bin/bash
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


def setup_in(variables, *flags):
    """The set-up of a worker that has these variables, and its preload these flags."""
    if isinstance(variables, list):
        variables = {entry["name"]: entry["value"] for entry in variables}
    with pytest.MonkeyPatch.context() as patch:
        for name in filter(is_of_a_setup, list(os.environ)):
            patch.delenv(name)
        for name in filter(is_of_a_setup, variables):
            patch.setenv(name, variables[name])
        return GPUSetup(*pieces_from_flags(flags))


def on_gpus(setup):
    """``setup`` as a job that has asked for GPUs gets it."""
    own = setup.get(DeviceAssignment) or DeviceAssignment()
    return setup | dataclasses.replace(own, require_gpu=True)


def started_by(*argv, env=None):
    """The variables and the arguments with which a command starts `PYTHON`."""
    output = subprocess.check_output(argv, env=os.environ | (env or {})).decode()
    variables, _, arguments = output.partition("\0\0")
    pairs = (entry.split("=", 1) for entry in variables.split("\0"))
    return dict(pairs), arguments.split("\0")[:-1]


def scheduler_client():
    """On a host: start a scheduler at `SCHEDULER`, and connect to it."""
    command = start(
        "scheduler", "dask", "scheduler", "--host=127.0.0.1", "--no-dashboard"
    )
    wait_for(lambda: listens(8786), "the scheduler", command)
    return Client(SCHEDULER, timeout=120)


def cluster_class(system):
    need_package("dask_jobqueue", "dask-jobqueue")
    import dask_jobqueue

    return getattr(dask_jobqueue, CLUSTERS[system])


def job_script(setup, system, address="tcp://127.0.0.1:8786", **own):
    cluster = cluster_class(system)
    own = {"memory": "4GiB", **({"disk": "1GB"} if system == "htcondor" else {}), **own}
    options = deploy.jobqueue.options(setup, cluster, **own)
    return cluster.job_cls(address, name=system, **options).job_script()


def job_command(script):
    """The command that runs a job script, or an HTCondor submit file's executable."""
    if not (found := re.search('^Arguments = "(.*)"$', script, re.MULTILINE)):
        return ["bash", "-c", script]
    words = re.findall(r"'((?:[^']|'')*)'|(\S+)", found[1].replace('""', '"'))
    executable = re.search("^Executable = (.*)$", script, re.MULTILINE)[1]
    return [executable, *(bare or quoted.replace("''", "'") for quoted, bare in words)]


def dask_cluster(**worker):
    """The least of a ``DaskCluster``, with these fields in its workers' container."""
    containers = {
        "worker": {"args": ["dask-worker"], **worker},
        "scheduler": {"args": ["dask-scheduler"]},
    }
    return {
        "apiVersion": "kubernetes.dask.org/v1",
        "kind": "DaskCluster",
        "metadata": {"name": "a"},
        "spec": {k: {"spec": {"containers": [c]}} for k, c in containers.items()},
    }


def write_tools(directory, **scripts):
    for name, text in scripts.items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)


def cloud_init(options, role, gpu_instance):
    """Rendered with no cluster, since making one looks up credentials."""
    from dask_cloudprovider.generic import vmcluster

    class Machine(vmcluster.VMInterface):
        def __init__(self):
            super().__init__()
            self.cluster = SimpleNamespace(uuid="test")

    class Scheduler(vmcluster.SchedulerMixin, Machine):
        pass

    class Worker(vmcluster.WorkerMixin, Machine):
        pass

    worker = {key: options[key] for key in ("worker_class", "worker_options")}
    machine = (
        Worker("tls://127.0.0.1:8786", **worker) if role == "worker" else Scheduler()
    )
    return vmcluster.VMCluster.render_cloud_init(
        SimpleNamespace(debug=False),
        image=machine.docker_image,
        command=machine.command,
        bootstrap=True,
        gpu_instance=gpu_instance,
        **{k: options.get(k) for k in ("env_vars", "docker_args", "extra_bootstrap")},
    )


def docker_line(cloud_init):
    """The one command that starts Dask. The others install things, or power off."""
    commands = yaml.safe_load(cloud_init)["runcmd"]
    [line] = [line for line in commands if line.startswith("docker run")]
    return line


def chart_workers(values, release):
    """The Pod of the chart's main workers, then those of its groups."""
    if not CHART:
        main = values["worker"]
        groups = values.get("additional_worker_groups", [])
        merged = [dask.config.merge(main, _not_empty(group)) for group in groups]
        return [_chart_pod(worker) for worker in (main, *merged)]
    text = subprocess.check_output(
        ["helm", "template", release, CHART, "-f-"], input=yaml.dump(values), text=True
    )
    found = {
        manifest["metadata"]["name"].partition("-worker")[2]: manifest["spec"]
        for manifest in yaml.safe_load_all(text)
        if manifest
        and manifest["metadata"].get("labels", {}).get("component") == "worker"
    }
    names = [
        f"-{group['name']}" for group in values.get("additional_worker_groups", [])
    ]
    return [found[name]["template"]["spec"] for name in ("", *names)]


def _not_empty(values):
    return {
        key: _not_empty(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value
    }


def _chart_pod(worker):
    args = [worker["image"]["dask_worker"], worker["custom_scheduler_url"]]
    if limits := worker.get("resources", {}).get("limits"):
        args += ["--nthreads", str(limits.get("cpu", 1))]
        args += ["--memory-limit", limits.get("memory", "4GiB")]
    args += ["--no-dashboard", "--dashboard-address", "8790", *worker["extraArgs"]]
    container = {key: worker[key] for key in ("env", "resources") if key in worker}
    pod = {key: worker[key] for key in ("tolerations", "nodeSelector") if key in worker}
    if mounts := worker.get("mounts"):
        pod["volumes"] = mounts["volumes"]
        container["volumeMounts"] = mounts["volumeMounts"]
    return {**pod, "containers": [{**container, "args": args}]}
