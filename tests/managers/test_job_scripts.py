"""dask-jobqueue's real job scripts, read and not run."""

import shlex
import shutil

import dask
import pytest

from dask_gpusetup import (
    ConfigError,
    DeviceAssignment,
    GPUSetup,
    ResourceTags,
    SetupError,
    deploy,
)
from dask_gpusetup.deploy import _rank
from tests.managers.evidence import SETUP
from tests.managers.rendering import (
    CLUSTERS,
    PYTHON,
    cluster_class,
    job_command,
    job_script,
    on_gpus,
    setup_in,
    started_by,
    write_tools,
)

DIRECTIVES = "job_extra_directives"


def worker_flags(script):
    """The worker command's flags, as Dask's own parser reads them."""
    from distributed.cli.dask_worker import main

    words = shlex.split(job_command(script)[-1].splitlines()[-1])
    words = words[words.index("worker") + 1 :]
    return main.make_context("worker", words, resilient_parsing=True).params


@pytest.mark.parametrize(
    ("system", "own", "line"),
    [
        ("slurm", {}, "#SBATCH --gres=gpu:4"),
        ("slurm", {"gpu_type": "a100"}, "#SBATCH --gres=gpu:a100:4"),
        ("slurm", {DIRECTIVES: ["--gres=ssd:1"]}, "#SBATCH --gres=ssd:1,gpu:4"),
        ("slurm", {DIRECTIVES: ["--partition=cpu,gpu"]}, "#SBATCH --gres=gpu:4"),
        ("pbs", {}, "#PBS -l select=1:ncpus=32:mem=4096MB:ngpus=4"),
        ("pbs", {"resource_spec": "select=1:a=b"}, "#PBS -l select=1:a=b:ngpus=4"),
        ("pbs", {"resource_spec": "nodes=1:ppn=8"}, "#PBS -l nodes=1:ppn=8:gpus=4"),
        ("pbs", {"resource_spec": "mem=4GB"}, "#PBS -l ngpus=4"),
        ("lsf", {}, '#BSUB -gpu "num=4:j_exclusive=yes"'),
        ("lsf", {"gpu_type": "A"}, '#BSUB -gpu "num=4:j_exclusive=yes:gmodel=A"'),
        ("sge", {}, "#$ -l gpu=4"),
        ("htcondor", {}, "request_gpus = 4"),
        ("htcondor", {"gpu_type": "A"}, 'require_gpus = regexp("A", DeviceName, "i")'),
    ],
)
def test_a_job_asks_for_gpus_and_runs_a_worker_on_each(system, own, line):
    script = job_script(SETUP, system, gpus=4, cores=32, **own)
    assert line in script.splitlines()
    flags = worker_flags(script)
    assert (flags["n_workers"], flags["nthreads"]) == ("4", 1)
    assert flags["memory_limit"] == "1.00GiB"
    assert flags["preload_nanny"] == ("dask_gpusetup",)


@pytest.mark.parametrize(
    ("system", "own", "without"),
    [
        ("slurm", ["--gres=gpu:2"], []),
        ("slurm", ["--gres gpu:1g.10gb:2"], []),
        ("slurm", ["--gres=ssd:1,gpu:a100:2"], ["--gres=ssd:1"]),
        ("slurm", ["--gres='gpu:2,ssd:1'"], ["--gres='ssd:1'"]),
        ("slurm", ["-p cpu,gpu", "--gpus-per-node=a100:2"], ["-p cpu,gpu"]),
        ("slurm", ["-G 2 --exclusive"], ["--exclusive"]),
        ("pbs", ["-l select=1:ngpus=2:a=b"], ["-l select=1:a=b"]),
        ("lsf", ['-gpu "mode=shared:num=2"'], []),
        ("sge", ["-l h_vmem=4G,gpu_card=2"], ["-l h_vmem=4G"]),
        ("htcondor", {"RequestGPUs": 2, "a": "b"}, {"a": "b"}),
    ],
)
def test_the_users_own_request_counts(system, own, without):
    cluster, given = cluster_class(system), {DIRECTIVES: own, "memory": "4GiB"}
    options = deploy.jobqueue.options(SETUP, cluster, **given)
    assert (options[DIRECTIVES], options["processes"]) == (own, 2)
    # This is what a worker group starts from.
    assert deploy.jobqueue._without_setup(cluster, options)[DIRECTIVES] == without
    with pytest.raises(ConfigError, match="gpus=3 contradicts the 2"):
        deploy.jobqueue.options(SETUP, cluster, gpus=3, **given)


@pytest.mark.parametrize("system", CLUSTERS)
def test_a_cpu_job_asks_for_no_gpu(system):
    script = job_script(SETUP, system, gpus=0, cores=2, processes=1)
    assert "gpu" not in script.lower().partition("export")[0]
    assert worker_flags(script)["nthreads"] == 2


def test_a_shared_gpu_has_a_worker_for_each_slot():
    setup = GPUSetup(DeviceAssignment(workers_per_gpu=2))
    flags = worker_flags(job_script(setup, "slurm", gpus=2, threads_per_worker=3))
    assert (flags["n_workers"], flags["nthreads"]) == ("4", 3)


def test_what_is_configured_is_added_to():
    cluster_class("slurm")
    configured = {
        "jobqueue.slurm.job-extra-directives": ["--exclusive"],
        "jobqueue.slurm.job-script-prologue": ["module load cuda"],
        "jobqueue.slurm.worker-extra-args": ["--lifetime 1h"],
    }
    with dask.config.set(configured):
        script = job_script(SETUP, "slurm")
    assert {"#SBATCH --exclusive", "module load cuda"} < set(script.splitlines())
    assert worker_flags(script)["lifetime"] == "1h"


def test_a_cpu_job_has_the_workers_that_dask_jobqueue_counts_on():
    cluster = cluster_class("slurm")
    options = deploy.jobqueue.options(SETUP, cluster, gpus=0, cores=8, memory="8GiB")
    job = cluster.job_cls("tcp://127.0.0.1:8786", name="a", **options)
    flags = worker_flags(job.job_script())
    assert int(flags["n_workers"]) == job.worker_processes > 1
    assert (flags["nthreads"] * job.worker_processes, flags["preload"]) == (8, ())


@pytest.mark.parametrize(
    ("system", "own", "message"),
    [
        ("slurm", {"gpus": -1}, "gpus=-1"),
        ("slurm", {"gpus": 4, "cores": 2}, "too few for the job's 4 workers"),
        ("pbs", {"memory": "1e400GB"}, "not a size"),
        ("slurm", {"memory": None}, "no memory"),
        ("slurm", {"gpus": 2, "nanny": False}, "without nannies"),
        ("slurm", {"gpu_type": "a100\nid"}, "not one word"),
        ("slurm", {"gpu_type": "a100", "request_gpus": False}, "would be lost"),
        ("slurm", {"worker_extra_args": "--lifetime 1h"}, "must be a list"),
        ("slurm", {"worker_command": "dask_cuda.cli"}, "not Dask's own worker"),
        ("pbs", {"gpu_type": "a100"}, "no standard spelling"),
        ("htcondor", {DIRECTIVES: ["a = b"]}, "must be a dict"),
    ],
)
def test_bad_options_are_refused(system, own, message):
    with pytest.raises(ConfigError, match=message):
        job_script(SETUP, system, **own)


@pytest.fixture(params=["bash", "tcsh"])
def run_job(request, tmp_path):
    """Render a Slurm job for a shell, run it, and return its worker's variables."""
    if not (shell := shutil.which(request.param)):
        pytest.skip(f"{request.param} is not installed")
    write_tools(tmp_path, python=PYTHON)

    def run(setup, env, **own):
        own |= {"shebang": f"#!{shell}", "python": tmp_path / "python"}
        write_tools(tmp_path, job=job_script(setup, "slurm", **own))
        return started_by(tmp_path / "job", env=env)[0]

    return run


@pytest.mark.parametrize(
    ("own", "grant", "visible"),
    [
        ({}, {}, "0,1"),
        ({}, {"CUDA_VISIBLE_DEVICES": "2,3"}, "2,3"),
        ({}, {"SLURM_JOB_GPUS": "2,3"}, None),
        ({"request_gpus": True}, {}, None),
        ({DIRECTIVES: ["--gpus=2"]}, {}, None),
    ],
)
def test_a_whole_node_is_the_jobs_own(run_job, monkeypatch, own, grant, visible):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    found = run_job(SETUP, grant, **{"gpus": 2, "request_gpus": False, **own})
    assert found.get("CUDA_VISIBLE_DEVICES") == visible


def test_the_submitters_variables_do_not_add_to_the_setup(run_job, monkeypatch):
    monkeypatch.setenv("DASK_GPUSETUP__RMM_POOL__SIZE", "0.5")
    monkeypatch.setenv("DASK_GPUSETUP__CLAIMS_DIRECTORY", "/own")
    setup = GPUSetup(ResourceTags({"A b": 1}))
    found = run_job(setup, {})
    assert setup_in(found) == on_gpus(setup)
    assert found["DASK_GPUSETUP__CLAIMS_DIRECTORY"] == "/own"


def _ranks_that_fail(jobs):
    _rank.make_worker = lambda *args, **options: None
    failed = []
    for job, visible in jobs:
        env = {**job, "CUDA_VISIBLE_DEVICES": visible, "GPUSETUP_SETTINGS": ""}
        monitor = {"distributed.diagnostics.nvml": True}
        with pytest.MonkeyPatch.context() as patch, dask.config.set(monitor):
            for name, value in env.items():
                patch.setenv(name, value)
            options = deploy.mpi.options(SETUP)["worker_options"]
            try:
                _rank.worker("tcp://127.0.0.1:1", **options)
            except SetupError as error:
                if "a GPU is required" not in str(error):
                    raise
                failed.append((job, visible))
    return failed


def test_a_rank_that_sees_no_gpu_fails_if_it_was_granted_some(simulator):
    gone = "GPU-ffffffff-0000-0000-0000-000000000000"
    granted = [({"SLURM_STEP_GPUS": "0"}, ""), ({"SGE_HGR_gpu": "1 3"}, "")]
    granted += [({job: "1"}, gone) for job in ("PBS_JOBID", "_CONDOR_JOB_AD")]
    others = [({"SLURM_JOB_ID": "1"}, ""), ({"PBS_JOBID": "1"}, ""), ({}, gone)]
    others += [({"_CONDOR_JOB_AD": "1"}, "10000")]
    assert simulator.run(_ranks_that_fail, granted + others) == granted


@pytest.mark.parametrize(("tasks", "ranks"), [("6", 6), ("2(x10),4", 4), ("", 1)])
def test_slurms_ranks_are_counted_without_ntasks_per_node(monkeypatch, tasks, ranks):
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", tasks)
    assert _rank._ranks_on_this_node() == ranks
