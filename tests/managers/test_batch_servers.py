"""Job queue workers on Grid Engine, HTCondor, and a Slurm without GRES."""

# ruff: noqa: F811 (the fixtures are imported)

import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from distributed import Client, LocalCluster

from dask_gpusetup import deploy
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import LOOPBACK, wait_until
from tests.managers.evidence import SETUP, check, gather
from tests.servers.grid_engine import FREE_GPUS, grid_engine  # noqa: F401
from tests.servers.htcondor import htcondor  # noqa: F401
from tests.servers.slurm import slurm_without_gres  # noqa: F401

pytestmark = pytest.mark.slow


def _run_jobs(server, class_name, jobs, own):
    """Describe the workers of ``jobs`` jobs with two GPUs each."""
    import dask_jobqueue

    cluster_class = getattr(dask_jobqueue, class_name)
    options = deploy.jobqueue.options(
        SETUP,
        cluster_class,
        gpus=2,
        cores=4,
        memory="2GiB",
        interface="lo",
        scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        job_script_prologue=["export OWN=kept"],
        **own,
    )
    with cluster_class(**options) as cluster, Client(cluster) as client:
        cluster.scale(2 * jobs)
        # If a job fails, say so now and not when the workers' time is up.
        wait_until(lambda: len(server.jobs()) == jobs, "the jobs to be submitted")
        wait_until(
            lambda: len(client.nthreads()) == 2 * jobs or len(server.jobs()) < jobs,
            "the workers",
            timeout=150,
        )
        assert len(server.jobs()) == jobs
        found = gather(client, 2 * jobs)
    wait_until(lambda: not server.jobs(), "the jobs to end")
    return found


def _by_grant(workers, variable):
    """The UUIDs that the workers use, by their job's value of ``variable``."""
    used = defaultdict(set)
    for worker in workers:
        used[worker["env"][variable]].add(worker["uuid"])
        assert (worker["threads"], worker["memory"]) == (1, 2**30)
        assert worker["env"]["OWN"] == "kept"
    assert len(used) == 2
    return used


def test_each_job_uses_the_gpus_that_grid_engine_gave(grid_engine, simulate_gpus):
    uuids = simulate_gpus(6).uuids
    own = {"job_extra_directives": ["-o $JOB_ID.log"]}
    found = grid_engine.run(_run_jobs, "SGECluster", 2, own)
    workers = check(found, [uuids[index] for index in FREE_GPUS])
    for grant, used in _by_grant(workers, "SGE_HGR_gpu").items():
        assert used == {uuids[int(index)] for index in grant.split()}


def test_each_job_uses_the_gpus_that_htcondor_gave(htcondor, simulate_gpus):
    wanted, other = SimulatedGPU(name="Wanted"), SimulatedGPU(name="Other")
    uuids = simulate_gpus([other, wanted, wanted] * 2).uuids
    directives = {"output": "$(Cluster).log", "error": "$(output)"}
    own = {"gpu_type": "wanted", "disk": "1MB", "job_extra_directives": directives}
    found = htcondor.run(_run_jobs, "HTCondorCluster", 2, own)
    workers = check(found, [uuids[index] for index in (1, 2, 4, 5)])
    for grant, used in _by_grant(workers, "_CONDOR_AssignedGPUs").items():
        # HTCondor names a GPU by the start of its UUID.
        assert {uuid[:12] for uuid in used} == set(grant.split(","))


def test_a_job_takes_the_gpus_of_a_whole_slurm_node(slurm_without_gres, simulator):
    own = {"request_gpus": False, "job_extra_directives": ["--output=%j.log"]}
    found = slurm_without_gres.run(_run_jobs, "SLURMCluster", 1, own)
    for worker in check(found, simulator.uuids[:2]):
        assert "SLURM_JOB_ID" in worker["env"]
        assert "SLURM_JOB_GPUS" not in worker["env"]


def _submit_plan(server, system, submit):
    Path("profile.yaml").write_text(yaml.safe_dump(SETUP.to_config()))
    plan = f"dask gpusetup plan --for {system} --gpu-profile profile.yaml"
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster, Client(cluster) as client:
        address = f"export DASK_SCHEDULER_ADDRESS={cluster.scheduler_address}"
        command = f"{address}; {plan} --jobs 2 --walltime 1h | {submit}"
        subprocess.run(command, shell=True, check=True)
        return gather(client, 2)


def test_grid_engine_takes_the_array_that_plan_prints(grid_engine, simulate_gpus):
    uuids = simulate_gpus(6).uuids
    found = grid_engine.run(_submit_plan, "sge", "qsub -o job.log")
    for worker in check(found, [uuids[index] for index in FREE_GPUS[:2]]):
        assert worker["uuid"] == uuids[int(worker["env"]["SGE_HGR_gpu"])]


def test_htcondor_takes_the_jobs_that_plan_prints(htcondor, simulate_gpus):
    uuids = simulate_gpus(2).uuids
    submit = "condor_submit 'error=$(Process).log' -"
    for worker in check(htcondor.run(_submit_plan, "htcondor", submit), uuids):
        assert worker["uuid"][:12] == worker["env"]["_CONDOR_AssignedGPUs"]
