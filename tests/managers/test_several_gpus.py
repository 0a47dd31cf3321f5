"""What each manager is asked for when a worker takes several GPUs."""

import pickle
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from distributed import Client
from distributed.system import MEMORY_LIMIT

from dask_gpusetup import ConfigError, DeviceAssignment, GPUSetup, deploy
from tests.harness import LOOPBACK, Command
from tests.managers.evidence import SETUP, check, gather
from tests.managers.rendering import CLUSTERS, setup_in
from tests.managers.test_plan_for import REQUESTS, plan, variables_in
from tests.servers.host import need_package

GiB = 2**30
PAIRS = GPUSetup(DeviceAssignment(gpus_per_worker=2))
COMMANDS = [*CLUSTERS, "kubernetes", "helm", "yarn"]


def last(flag, text):
    return re.findall(rf"--{flag}[= ]([\w.]+)", text)[-1]


@pytest.mark.parametrize("manager", REQUESTS)
def test_by_default_a_job_has_the_gpus_of_one_worker(manager):
    done = plan(manager, "--gpus-per-worker", "4")
    assert done.exit_code == 0, done.output
    assert REQUESTS[manager] in done.stdout
    assert "--nworkers" not in done.stdout
    assignment = setup_in(variables_in(done.stdout)).get(DeviceAssignment)
    assert assignment == DeviceAssignment(require_gpu=True, gpus_per_worker=4)
    assert "PER_WORKER" not in plan(manager).stdout


@pytest.mark.parametrize("manager", COMMANDS)
def test_a_jobs_gpus_and_memory_are_divided_among_its_workers(manager):
    text = plan(manager, "--gpus", "4", "--gpus-per-worker", "2").stdout
    assert REQUESTS[manager] in text
    assert (last("nworkers", text), last("nthreads", text)) == ("2", "1")
    assert last("memory-limit", text) in ("32.00GiB", str(32 * GiB))


@pytest.mark.parametrize(
    ("manager", "words"),
    [
        ("slurm", "--cpus-per-task=4"),
        ("pbs", "ncpus=4"),
        ("lsf", "#BSUB -n 4"),
        ("htcondor", "DaskWorkerCores = 4"),
        ("yarn", "vcores: 4"),
        ("gateway", "Ask for 4 GPUs"),
    ],
)
def test_there_is_a_core_for_each_gpu(manager, words):
    assert words in plan(manager, "--gpus-per-worker", "4").stdout


def test_cpu_jobs_beside_them_take_no_gpus():
    text = plan("yarn", "--gpus-per-worker", "2", "--cpu-jobs", "1").stdout
    service = yaml.safe_load(text)["services"]["dask.cpu-worker"]
    assert (service["resources"]["gpus"], service["resources"]["vcores"]) == (0, 1)
    assert setup_in(service["env"]).get(DeviceAssignment) == DeviceAssignment([])


def test_ec2_takes_the_smallest_instance_that_workers_fill():
    assert "g5.12xlarge" in plan("ec2", "--gpus-per-worker", "2").stdout


@pytest.mark.parametrize(
    ("manager", "flags", "words"),
    [
        *((m, "--gpus 3", "3 GPUs, which is not a multiple of") for m in REQUESTS),
        ("slurm", "--directive=--gres=gpu:1", "has 1 GPU, which is not a multiple"),
        ("slurm", "--gpu-type a100_3g.20gb", "not MIG instances (3g.20gb)"),
        ("slurm", "--directive=--gres=gpu:1g.10gb:2", "not MIG instances (1g.10gb)"),
        ("kubernetes", "--mig 1g.10gb", "not the Pod's MIG instances"),
        ("helm", "--limit nvidia.com/mig-1g.10gb=2", "not the Pod's MIG instances"),
        ("kubernetes", "--pods-per-gpu 2", "not GPUs that other Pods share"),
        ("helm", "--gpu-type NVIDIA-L4-SHARED", "not GPUs that other Pods share"),
        ("ec2", "--machine-type g5.2xlarge", "g5.2xlarge has 1 GPU, which is not"),
    ],
)
def test_a_shape_that_cannot_work_is_refused(manager, flags, words):
    done = plan(manager, "--gpus-per-worker", "2", *flags.split())
    assert (done.exit_code, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert words in line
    assert "gpus_per_worker=2" in line


def test_ssh_and_the_gateway():
    worker = deploy.ssh.options(PAIRS, gpus=6)["worker_options"]
    assert (worker["n_workers"], worker["memory_limit"]) == (3, 1 / 3)
    assert deploy.ssh.options(PAIRS)["worker_options"]["n_workers"] == 1
    with pytest.raises(ConfigError, match=r"3 workers .* need 6 GPUs, and get 4"):
        deploy.ssh.options(PAIRS, gpus=4, worker_options={"n_workers": 3})
    with pytest.raises(ConfigError, match=r"cannot use 4 GPUs\. Pass gpus=2"):
        deploy.gateway.options(PAIRS, gpus=4)


def _on_this_host():
    def nannies(**arguments):
        setup = GPUSetup(DeviceAssignment(**arguments))
        return len(deploy.spec.options(setup)["workers"])

    return [
        nannies(gpus_per_worker=2),
        nannies(gpus_per_worker=2, devices=[0, 1, 2]),
        nannies(exclude=[0]),
    ]


def test_a_spec_cluster_has_a_nanny_for_each_of_the_hosts_slots(simulator):
    assert simulator.run(_on_this_host) == [2, 1, 3]


def rank(worker_class):
    from dask_jobqueue.slurm import SLURMRunner

    options = deploy.jobqueue.runner_options(
        SETUP | DeviceAssignment(gpus_per_worker=2),
        scheduler_options={"dashboard": False, **LOOPBACK},
        worker_class=worker_class,
        worker_options={"dashboard": False, **LOOPBACK},
    )
    with SLURMRunner(**options) as runner, Client(runner.scheduler_address) as client:
        Path("found").write_bytes(pickle.dumps(gather(client, 2)))


@pytest.mark.slow
def test_runner_ranks_take_a_pair_each(simulator, tmp_path):
    need_package("dask_jobqueue", "dask-jobqueue")
    # The runner knows Slurm only by its variables. One of its workers has a nanny.
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_GPUS": "0,1,2,3"}
    job |= dict.fromkeys(["SLURM_NTASKS", "SLURM_TASKS_PER_NODE"], "4")
    with ExitStack() as stack:
        ranks = []
        for number, kind in enumerate(["Worker"] * 3 + ["Nanny"]):
            script = f"import {__name__} as test; test.rank('distributed.{kind}')"
            env, log = job | {"SLURM_PROCID": str(number)}, tmp_path / f"{number}.log"
            ranks.append(Command([sys.executable, "-c", script], log, env, tmp_path))
            stack.callback(ranks[-1].kill)
        ranks[1].process.wait(170)
    assert (tmp_path / "found").exists(), "\n".join(each.output for each in ranks)
    found = pickle.loads((tmp_path / "found").read_bytes())
    workers = check(found, simulator.uuids[::2])
    assert sorted(u for w in workers for u in w["uuids"]) == sorted(simulator.uuids)
    for worker in workers:
        assert (worker["resources"]["GPU"], worker["memory"]) == (2, MEMORY_LIMIT // 4)
