import pickle
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

from dask_gpusetup import deploy
from tests.harness import LOOPBACK, wait_until
from tests.managers.evidence import SETUP, check, gather
from tests.servers.slurm import CLUSTER_OPTIONS

pytestmark = pytest.mark.slow


def _two_jobs(slurm):
    from dask_jobqueue import SLURMCluster

    options = deploy.jobqueue.options(
        SETUP,
        SLURMCluster,
        gpus=2,
        gpu_type="sim",
        cores=8,
        memory="2GiB",
        job_script_prologue=["export OWN=kept"],
        worker_extra_args=["--resources", "OWN=1"],
        **CLUSTER_OPTIONS,
    )
    with SLURMCluster(**options) as cluster, Client(cluster) as client:
        cluster.scale(4)
        # If a job fails, say so now and not when the workers' time is up.
        wait_until(lambda: len(slurm.jobs()) == 2, "the jobs to be submitted")
        wait_until(lambda: len(client.nthreads()) == 4 or len(slurm.jobs()) < 2)
        assert len(slurm.jobs()) == 2
        found = gather(client, 4), slurm.jobs("%b %C")
    wait_until(lambda: not slurm.jobs(), "the jobs to end")
    return found


def test_two_jobs_on_a_node_each_use_the_gpus_that_slurm_gave(slurm, simulator):
    found, jobs = slurm.run(_two_jobs)
    assert [job.split("gpu:")[1] for job in jobs] == ["sim:2 8"] * 2
    used = defaultdict(set)
    for worker in check(found, simulator.uuids):
        used[worker["env"]["SLURM_JOB_GPUS"]].add(simulator.uuids.index(worker["uuid"]))
        assert (worker["threads"], worker["memory"]) == (1, 2**30)
        assert (worker["env"]["OWN"], worker["resources"]["OWN"]) == ("kept", 1)
    assert used == {"0,1": {0, 1}, "2,3": {2, 3}}


def _submit_by_hand(slurm, flags, submit, workers):
    Path("profile.yaml").write_text(yaml.safe_dump(SETUP.to_config()))
    plan = "dask gpusetup plan --for slurm --gpu-profile profile.yaml " + flags
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster, Client(cluster) as client:
        address = f"DASK_SCHEDULER_ADDRESS={cluster.scheduler_address}"
        subprocess.run(f"export {address}; {plan} | {submit}", shell=True, check=True)
        return gather(client, workers), sorted(slurm.jobs("%P %l %a"))


def test_what_plan_prints_submits_gpu_jobs_and_cpu_jobs(slurm, simulator):
    flags = "--jobs 2 --queue gpu --cpu-jobs 1 --walltime 2h --account own"
    found, jobs = slurm.run(_submit_by_hand, flags, "sh", 3)
    check(found, simulator.uuids[:2], cpu_workers=1)
    assert jobs == ["cpu 2:00:00 own", *["gpu 2:00:00 own"] * 2]


def test_a_whole_node_without_gres_takes_a_flag_added_by_hand(slurm, simulator):
    edit = "sed '$s/$/ --hide-peers/' | sbatch -o job.log"
    found, _ = slurm.run(_submit_by_hand, "--gpus 2 --no-request-gpus", edit, 2)
    for worker in check(found, simulator.uuids[:2]):
        assert "SLURM_JOB_GPUS" not in worker["env"]
        assert worker["env"]["CUDA_VISIBLE_DEVICES"] in ("0", "1")


def test_each_worker_of_a_job_takes_two_of_its_gpus(slurm, simulator):
    flags = "--gpus 4 --gpus-per-worker 2 --memory 2GiB"
    found, _ = slurm.run(_submit_by_hand, flags, "sbatch -o job.log", 2)
    pairs = [worker["uuids"] for worker in found["workers"]]
    assert sorted(uuid for pair in pairs for uuid in pair) == sorted(simulator.uuids)
    for worker in found["workers"]:
        assert (worker["resources"]["GPU"], worker["memory"]) == (2, 2**30)


def rank():
    from dask_jobqueue.slurm import SLURMRunner

    options = deploy.jobqueue.runner_options(
        SETUP,
        scheduler_options={"host": "127.0.0.1", "dashboard": False},
        worker_options={"resources": {"OWN": 1}},
    )
    with SLURMRunner(**options) as runner, Client(runner.scheduler_address) as client:
        Path("found").write_bytes(pickle.dumps(gather(client, 2)))


def _srun(slurm):
    script = f"import {__name__} as test; test.rank()"
    subprocess.run(["srun", "-n4", "--gres=gpu:2", sys.executable, "-c", script])
    return pickle.loads(Path("found").read_bytes())


def test_runner_ranks_take_a_gpu_each(slurm, simulator):
    for worker in check(slurm.run(_srun), simulator.uuids[:2]):
        assert (worker["threads"], worker["resources"]["OWN"]) == (1, 1)
        assert worker["memory"] == MEMORY_LIMIT // 4
