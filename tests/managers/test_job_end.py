"""Workers whose job nears its time limit, and the scripts that tell them of it."""

import operator
import os
import subprocess
import time
from pathlib import Path

import dask
import pytest
from distributed import Client, Event, LocalCluster, NannyPlugin, get_worker, wait

from dask_gpusetup import ConfigError, deploy
from dask_gpusetup.runtime.hand_over import CARETAKER_PREFIX
from dask_gpusetup.runtime.job_end import job_deadline
from tests.harness import LOOPBACK, PRELOAD, wait_until
from tests.managers.evidence import SETUP
from tests.managers.rendering import (
    CLUSTERS,
    PYTHON,
    cluster_class,
    job_command,
    job_script,
    started_by,
    write_tools,
)
from tests.managers.test_plan_for import plan
from tests.servers.host import output

START, WALLTIME = "GPUSETUP_JOB_START", "GPUSETUP_WALLTIME"
DIRECTIVES = "job_extra_directives"
EARLY = "--preload-nanny=dask_gpusetup"


@pytest.mark.parametrize(
    ("system", "own", "seconds"),
    [
        *((system, {}, 1800) for system in ("slurm", "pbs", "lsf", "sge")),
        ("slurm", {"walltime": 90}, 5400),
        ("slurm", {"walltime": "1:30"}, 120),
        ("slurm", {"walltime": "100:00:00"}, 360000),
        ("slurm", {"walltime": "1-2"}, 93600),
        ("slurm", {"walltime": "1-2:03"}, 93780),
        ("slurm", {"walltime": "1-02:03:00"}, 93780),
        *(("slurm", {"walltime": no}, None) for no in (0, "-1", "UNLIMITED")),
        ("slurm", {DIRECTIVES: ["--time=5", "--time-min=1", "--tmp=9"]}, 300),
        ("slurm", {DIRECTIVES: ["--exclusive -t7"]}, 420),
        ("slurm", {"job_directives_skip": ["-t "]}, None),
        ("pbs", {"walltime": "90"}, 90),
        ("pbs", {"walltime": "1:30.5"}, 90),
        ("pbs", {"walltime": "1:02:03:04"}, 93784),
        ("pbs", {DIRECTIVES: ["-l walltime=2:00:00,soft_walltime=5"]}, 7200),
        ("lsf", {"walltime": "90"}, 5400),
        ("lsf", {"walltime": "1:30"}, 5400),
        ("lsf", {DIRECTIVES: ["-W 2:00", "-We 5"]}, 7200),
        ("lsf", {"walltime": "1:30/model"}, None),
        ("sge", {"walltime": "90"}, 90),
        ("sge", {"walltime": "1::1"}, 3601),
        ("sge", {"walltime": "INFINITY"}, None),
        ("sge", {"resource_spec": "h_vmem=4G,s_rt=0:10:0"}, 600),
        ("htcondor", {}, None),
        ("htcondor", {DIRECTIVES: {"allowed_job_duration": 90}}, 90),
        ("htcondor", {DIRECTIVES: {"+MaxRuntime": "90"}}, 90),
    ],
)
def test_a_script_notes_its_start_and_its_limit(tmp_path, system, own, seconds):
    write_tools(tmp_path, python=PYTHON)
    script = job_script(SETUP, system, python=tmp_path / "python", **own)
    before = int(time.time())
    found, _ = started_by(*job_command(script))
    assert found.get(WALLTIME) == (seconds and str(seconds))
    if seconds or system == "slurm":
        assert before <= int(found[START]) <= time.time()


@pytest.mark.parametrize("system", CLUSTERS)
def test_plan_passes_its_walltime_on(system):
    assert f"export {WALLTIME}=14400" in plan(system, "--walltime", "4h").stdout


def test_a_directive_is_the_scripts_only_time_limit():
    script = plan("slurm", "--directive=--time=2:00:00").stdout
    assert f"{WALLTIME}=7200" in script
    assert "#SBATCH -t" not in script
    done = plan("slurm", "--directive=-t 5", "--walltime=1h")
    assert "Keep one" in done.stderr


def test_a_group_has_its_own_limit_and_not_the_clusters():
    slurm = cluster_class("slurm")
    with dask.config.set({"jobqueue.slurm.walltime": "2:00:00"}):
        options = deploy.jobqueue.options(SETUP, slurm, memory="1GB")
    assert options["walltime"] == "2:00:00"
    inherited = deploy.jobqueue._without_setup(slurm, options)
    script = job_script(SETUP, "slurm", **inherited | {"walltime": "5"})
    assert (script.count(START), script.count(WALLTIME)) == (1, 1)
    assert f"{WALLTIME}=300\n" in script


@pytest.mark.parametrize(
    ("env", "deadline"),
    [
        ({START: "100", WALLTIME: "20"}, (110, 120)),
        ({START: "100", WALLTIME: "120"}, (190, 220)),
        ({START: "100", WALLTIME: "1800"}, (1720, 1900)),
        ({START: "100", WALLTIME: "86400"}, (85900, 86500)),
        ({START: "100", WALLTIME: "20", "SLURM_JOB_END_TIME": "220"}, (190, 220)),
        ({"SLURM_JOB_END_TIME": "220"}, None),
        ({START: "100"}, None),
    ],
)
def test_the_hand_over_fits_the_walltime(monkeypatch, env, deadline):
    monkeypatch.setattr(os, "environ", env)
    assert job_deadline() == deadline


def test_an_edited_limit_must_be_seconds(monkeypatch):
    monkeypatch.setattr(os, "environ", {START: "100", WALLTIME: "4h"})
    with pytest.raises(ConfigError, match=f"{WALLTIME}='4h' is not whole seconds"):
        job_deadline()


def ending_job(later=0):
    """The variables of a job whose last ten minutes begin ``later`` s from now."""
    return {START: str(int(time.time()) - 5400 + later), WALLTIME: "6000"}


def where(_=None):
    return get_worker().address


def where_once_set(name):
    Event(f"{name}-began").set()
    Event(name).wait()
    return where()


def senders(dask_worker):
    return {entry["who"] for entry in dask_worker.transfer_incoming_log}


def holders(client, futures):
    return {address for found in client.who_has(futures).values() for address in found}


@pytest.mark.filterwarnings("ignore:A job is near its time limit")
def test_a_job_works_on_alone_and_then_leaves_all_to_an_heir(cluster, simulator):
    client = cluster.client
    client.sync(cluster.scheduler.extensions["stealing"].stop)
    job = cluster.worker(EARLY, "--nworkers=2", nanny=True, env=ending_job())
    first, second = ending = cluster.wait_for_plugins(2)
    loose = {"pure": False, "allow_other_workers": True}
    results = [client.submit(where, workers=[at], **loose) for at in ending * 5]
    made_on = client.gather(results)
    wait_until(lambda: "no worker outlasts it" in str(client.get_events("warn")))
    running = client.submit(where_once_set, "go", workers=[first], **loose)
    Event("go-began").wait()
    queued = client.submit(where, workers=[first], **loose)

    cluster.worker(*PRELOAD)
    wait_until(lambda: second not in cluster.scheduler.workers, "the idle one to go")
    [heir] = set(cluster.scheduler.workers) - {first}
    assert queued.result() == heir
    wait_until(lambda: all(heir in at for at in client.who_has(results).values()))
    assert client.run(senders, workers=[first]) == {first: set()}

    Event("go").set()
    assert job.process.wait(90) == 0, job.output
    # What had been computed again would name the heir.
    assert client.gather([running, *results]) == [first, *made_on]
    assert not any(task.suspicious for task in cluster.scheduler.tasks.values())


@pytest.mark.filterwarnings("ignore:A job is near its time limit")
def test_a_job_that_ends_moments_later_is_given_no_results(cluster, simulator):
    client = cluster.client
    cluster.worker(*PRELOAD, "--name=later", env=ending_job(later=20))
    [later] = cluster.wait_for_plugins(1)
    running = client.submit(where_once_set, "go")
    Event("go-began").wait()
    job = cluster.worker(*PRELOAD, "--name=first", env=ending_job())
    results = client.map(where, range(20), workers=["first"])
    wait(results)
    # Make the heir the fuller worker, which Dask would pass over.
    cluster.worker("--preload", "import sys; sys.ballast = b'a' * 2**28")
    assert job.process.wait(90) == 0, job.output
    assert client.run(senders, workers=[later]) == {later: set()}
    Event("go").set()
    assert running.result() == later


def test_a_worker_that_has_waited_for_a_gpu_has_its_jobs_deadline(
    cluster, simulate_gpus
):
    simulate_gpus(1)
    holder = cluster.worker(*PRELOAD)
    cluster.wait_for(1)
    waits = (*PRELOAD, "--when-full", "wait")
    job = cluster.worker(EARLY, *waits, nanny=True, env=ending_job())
    wait_until(lambda: "waits for a slot" in job.output)
    cluster.worker()
    cluster.wait_for(2)
    holder.kill()
    assert job.process.wait(90) == 0, job.output
    assert "near its time limit" in job.output


@pytest.mark.filterwarnings("ignore:A job is near its time limit")
def test_a_restarted_worker_has_its_jobs_deadline(cluster, simulator):
    job = cluster.worker(EARLY, nanny=True, env=ending_job())
    cluster.client.restart_workers(cluster.wait_for_plugins(1), timeout=90)
    [restarted] = cluster.wait_for_plugins(1)
    result = cluster.client.submit(where)
    wait(result)
    cluster.worker()
    assert job.process.wait(90) == 0, job.output
    assert result.result() == restarted


@pytest.mark.filterwarnings("ignore:A job is near its time limit")
def test_an_actor_stays_while_the_results_beside_it_move(cluster, simulator):
    client = cluster.client
    job = cluster.worker(*PRELOAD, env=ending_job())
    [ending] = cluster.wait_for_plugins(1)
    actor = client.submit(list, [1], actor=True)
    result = client.submit(where)
    wait([actor, result])
    cluster.worker()
    wait_until(lambda: holders(client, [result]) - {ending}, "a copy")
    assert actor.result().pop().result() == 1
    job.kill()
    wait_until(lambda: ending not in cluster.scheduler.workers)
    assert result.result() == ending


@pytest.mark.filterwarnings("ignore:A job is near its time limit")
def test_a_job_stays_while_its_nanny_has_a_caretaker(cluster, simulator):
    client, handlers = cluster.client, cluster.scheduler.handlers
    job = cluster.worker(EARLY, nanny=True, env=ending_job())
    cluster.wait_for_plugins(1)
    client.register_plugin(NannyPlugin(), name=f"{CARETAKER_PREFIX}0")
    retire, closing = handlers["retire_workers"], []

    async def noting(**arguments):
        closing.append(arguments["close_workers"])
        return await retire(**arguments)

    handlers["retire_workers"] = noting
    cluster.worker()
    wait_until(lambda: len(closing) > 1, "a second attempt to leave")
    assert not any(closing)
    client.unregister_worker_plugin(f"{CARETAKER_PREFIX}0", nanny=True)
    assert job.process.wait(90) == 0, job.output


def _outlive_a_job(slurm):
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster, Client(cluster) as client:
        Path("site.yaml").write_text("interface: lo\nscheduler-file: $PWD/where.json\n")
        client.write_scheduler_file("where.json")

        def submit(flags):
            command = f"dask gpusetup plan --for slurm {flags} | sbatch -o %j.log"
            subprocess.run(command, shell=True, check=True)

        submit("--worker-options site.yaml --gpus 2 --walltime 2m")
        client.wait_for_workers(2)
        results = client.map(where, range(20))
        before = client.gather(results)
        submit("--worker-options site.yaml --walltime 1h")
        wait_until(lambda: slurm.jobs() == ["2"], "the first job to end", timeout=200)
        state = ("squeue", "-h", "-t", "all", "-j", "1", "-o", "%T")
        wait_until(lambda: output(*state) != "COMPLETING")
        return before, client.gather(results), output(*state)


@pytest.mark.slow
@pytest.mark.timeout(330)
def test_a_slurm_job_completes_and_its_results_outlive_it(slurm, simulator):
    before, after, state = slurm.run(_outlive_a_job, timeout=300)
    assert (after, state) == (before, "COMPLETED")


def _limits_of(slurm, scripts):
    for script in scripts:
        output("sbatch", "--hold", text=script)
    return [line.split()[1] for line in sorted(slurm.jobs("%i %l"))]


@pytest.mark.slow
def test_slurm_reads_each_format_as_the_script_does(slurm):
    formats = ["90", "1:30", "26:00:01", "1-2", "1-2:03", "1-2:03:04"]
    scripts = [job_script(SETUP, "slurm", walltime=text) for text in formats]
    for script, limit in zip(scripts, slurm.run(_limits_of, scripts), strict=True):
        numbers = map(int, limit.replace("-", ":").split(":")[::-1])
        seconds = sum(map(operator.mul, numbers, (1, 60, 3600, 86400)))
        assert f"{WALLTIME}={seconds}\n" in script
