"""Groups on batch systems and on Kubernetes, with the real servers."""

import json
import warnings

import pytest
from distributed import Client, Event

from dask_gpusetup import (
    ConfigError,
    DeviceAssignment,
    GPUSetup,
    PreImport,
    WorkerGroup,
    deploy,
    worker_groups,
)
from dask_gpusetup.deploy._batch_groups import _cause_in
from tests.groups.work import (
    BIG,
    GPU,
    decisions,
    hold,
    jobs,
    run_two_stages,
    two_groups,
)
from tests.harness import LOOPBACK, wait_until
from tests.servers import kubernetes as kubernetes_server
from tests.servers import slurm as slurm_server
from tests.servers.node import gpus_of

slurm, kubernetes = slurm_server.slurm, kubernetes_server.kubernetes

DEFAULT = GPUSetup.from_profile("default")
BROKEN = GPUSetup.from_profile("cpu") | PreImport("no_such_module")


def _on_slurm(slurm):
    from dask_jobqueue import SLURMCluster

    own = {"cores": 2, "memory": "4GB", **slurm_server.CLUSTER_OPTIONS}
    with SLURMCluster(**own) as cluster, cluster.get_client() as client:
        groups = worker_groups(cluster)
        gpu = {"queue": "gpu", "gpus": 1}
        for group in two_groups(gpu, {"queue": "cpu", "memory": "9GiB"}):
            groups.add(group)
        run_two_stages(client, groups)
        wait_until(lambda: not slurm.jobs(), "Slurm's jobs to end")

        groups["gpu"].scale(1)
        groups["big"].scale(1)
        wait_until(lambda: len(slurm.jobs()) == 2)
        asked = sorted(slurm.jobs("%P %m %b"))
        cluster.scale(0)
        decisions(groups, 1)
        assert len(slurm.jobs()) == 2
    wait_until(lambda: not slurm.jobs(), "closing to end the jobs")
    return asked


@pytest.mark.slow
def test_two_stages_on_slurm(slurm):
    big, gpu = slurm.run(_on_slurm)
    assert big == "cpu 9G N/A"
    assert gpu.startswith("gpu 4G gres")


def _waiting_and_failing_jobs(slurm):
    from dask_jobqueue import SLURMCluster

    own = {"cores": 4, "memory": "4GB", **slurm_server.CLUSTER_OPTIONS}
    with SLURMCluster(**own) as cluster, cluster.get_client() as client:
        warnings.simplefilter("ignore")
        groups = worker_groups(cluster)
        bad = groups.add(WorkerGroup("bad", BROKEN, 1, options={"processes": 1}))
        lost = groups.add(WorkerGroup("lost", count=1, options={"queue": "nowhere"}))
        errors = [str(wait_until(lambda g=group: g.error)) for group in (bad, lost)]
        bad.scale(0)
        lost.scale(0)

        # Slurm has four GPUs, so the second of these jobs waits.
        gpu = groups.add(WorkerGroup("gpu", DEFAULT, options={"gpus": 3}))
        gpu.adapt(maximum=30, interval=0.2)
        held = client.map(hold, range(5), resources=GPU)
        wait_until(lambda: len(gpu.workers) == 3)
        decisions(groups, 10)
        assert sorted(slurm.jobs("%T")) == ["PENDING", "RUNNING"]
        Event("go").set()
        assert client.gather(held) == ["gpu"] * 5
        wait_until(lambda: slurm.jobs("%T") == ["RUNNING"], "the other to be cancelled")
        client.cancel(held)
        wait_until(lambda: not slurm.jobs() and not jobs(gpu))
        return errors


@pytest.mark.slow
def test_slurm_jobs_that_wait_or_fail(slurm):
    crashed, refused = slurm.run(_waiting_and_failing_jobs)
    assert "no_such_module" in crashed
    assert "jobs/" in crashed
    assert "invalid partition" in refused


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("a\nbash: python: not found\n", "bash: python: not found"),
        ("OSError: a\nSetupError: b\nCPU time used: 1 s\n", "SetupError: b"),
        ("OSError: a\nRuntimeError: Nanny failed to start.\n", "OSError: a"),
    ],
)
def test_the_cause_is_found_in_a_jobs_log(tmp_path, log, cause):
    (tmp_path / "log").write_text(log)
    assert _cause_in(tmp_path / "log") == cause


def test_a_groups_job_script_and_limits():
    jobqueue = pytest.importorskip("dask_jobqueue")
    own = deploy.jobqueue.options(
        DEFAULT,
        jobqueue.PBSCluster,
        gpus=4,
        cores=8,
        memory="8GB",
        worker_extra_args=["--resources", "'OWN=1 MORE=2'", "--lifetime", "1h"],
        scheduler_options={"dashboard": False, **LOOPBACK},
    )
    with jobqueue.PBSCluster(**own) as cluster:
        groups = worker_groups(cluster)
        big = groups.add(WorkerGroup("big", resources=BIG, options={"queue": "fat"}))
        launcher = big._scaler.launcher
        script = launcher.job_class("tcp://a", "b", **launcher.options).job_script()
        for wanted in ("-q fat", "GPUSETUP_GROUP=big", "--lifetime 1h", "--nthreads 8"):
            assert wanted in script
        for unwanted in ("ngpus", "--resources", "MORE", "--nworkers"):
            assert unwanted not in script

        gpu = groups.add(WorkerGroup("gpu", DEFAULT, options={"gpus": 4}))
        with pytest.raises(ConfigError, match=r"Give a limit, like adapt\(maximum=8\)"):
            gpu.adapt()
        with pytest.raises(ConfigError, match=r"has 4 workers\. Raise it to 4"):
            gpu.adapt(maximum=3)
        gpu.adapt(maximum=11)
        assert "adapts from 0 to 8" in repr(gpu)
        pair = DEFAULT | DeviceAssignment(gpus_per_worker=2)
        pairs = groups.add(WorkerGroup("pair", pair, options={"gpus": 4}))._scaler
        assert (pairs.launcher.workers_per_job, pairs.offer().kinds) == (
            2,
            [{"GPU": 2}],
        )
        with pytest.raises(ConfigError, match="unexpected keyword argument 'qeue'"):
            groups.add(WorkerGroup("typo", options={"qeue": "gpu"}))


def test_jobqueues_local_cluster():
    jobqueue = pytest.importorskip("dask_jobqueue.local")
    with (
        jobqueue.LocalCluster(
            cores=1,
            memory="2GB",
            nanny=False,
            worker_extra_args=["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"],
            scheduler_options={"dashboard": False, **LOOPBACK},
        ) as cluster,
        cluster.get_client() as client,
    ):
        worker_groups(cluster).add(WorkerGroup("big", resources=BIG)).adapt(maximum=1)
        Event("go").set()
        assert client.submit(hold, resources=BIG).result() == "big"


def _on_kubernetes(kubernetes):
    from dask_kubernetes.operator import KubeCluster, make_cluster_spec

    def listed(kind):
        return kubernetes_server.kubectl("get", kind, "-o=name").split()

    spec = deploy.kubernetes.cluster_spec(
        DEFAULT, make_cluster_spec("a", n_workers=0), gpus=1
    )
    with (
        KubeCluster(
            custom_cluster_spec=spec, quiet=True, shutdown_on_close=False
        ) as cluster,
        Client(cluster) as client,
    ):
        warnings.simplefilter("ignore")
        groups = worker_groups(cluster)
        for group in two_groups():
            groups.add(group)
        assert len(listed("daskworkergroups")) == 3
        with pytest.raises(ConfigError, match="cannot go with worker groups"):
            cluster.adapt(0, 2)
        run_two_stages(client, groups)
        wait_until(lambda: len(kubernetes.pods()) == 1, "only the scheduler's Pod")

        # The operator would rather retire the group's worker, which holds nothing.
        groups["big"].scale(1)
        cluster.scale(1)
        client.wait_for_workers(2)
        (member,) = wait_until(lambda: groups["big"].workers)
        (own,) = set(client.nthreads()) - {member}
        held = client.submit(bytes, 1000, workers=[own])
        held.result()
        cluster.scale(0)
        wait_until(lambda: len(client.nthreads()) == 1)
        assert list(client.nthreads()) == [member]
        held.cancel()
        groups["big"].scale(0)
        wait_until(lambda: len(kubernetes.pods()) == 1, "only the scheduler's Pod")

        # This Pod fits on no node. The test says of it what a kubelet would.
        huge = groups.add(WorkerGroup("huge", DEFAULT, 8, options={"gpus": 8}))
        (pod,) = wait_until(
            lambda: [
                p for p in kubernetes.pods() if gpus_of(p["spec"]["containers"][0])
            ]
        )
        waiting = {"reason": "ImagePullBackOff", "message": "no such image"}
        status = {"name": "worker", "image": "x", "imageID": "", "ready": False}
        status |= {"restartCount": 0, "state": {"waiting": waiting}}
        kubernetes_server.kubectl(
            *("patch", "pod", pod["metadata"]["name"], "--subresource=status"),
            *(
                "--type=merge",
                "-p",
                json.dumps({"status": {"containerStatuses": [status]}}),
            ),
        )
        error = str(wait_until(lambda: huge.error))
    return error, listed("daskworkergroups")


@pytest.mark.slow
def test_two_stages_on_kubernetes(kubernetes):
    error, left = kubernetes.run(_on_kubernetes)
    assert "ImagePullBackOff: no such image" in error
    assert [name.rpartition("/")[2] for name in left] == ["a-default"]
