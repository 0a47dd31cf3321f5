import pytest
from distributed import Client

from dask_gpusetup import deploy
from tests.harness import wait_until
from tests.managers.evidence import SETUP, check, gather
from tests.servers.node import gpus_of

pytestmark = pytest.mark.slow

POOL = {"pool": "accelerated"}


def _cluster_with_groups(kubernetes):
    from dask_kubernetes.operator import KubeCluster, make_cluster_spec

    own = make_cluster_spec(
        "a", n_workers=2, env={"OWN": "kept"}, resources={"limits": {"memory": "1Gi"}}
    )
    spec = deploy.kubernetes.cluster_spec(
        SETUP, own, gpus=1, scheduler_gpus=1, node_selector=POOL
    )
    with (
        KubeCluster(custom_cluster_spec=spec, quiet=True) as cluster,
        Client(cluster) as client,
    ):
        before = gather(client, 2)
        cluster.scale(1)
        wait_until(lambda: len(kubernetes.pods()) == 2, "a Pod to be removed")
        stored = cluster.sync(_stored_manifest)
        with pytest.warns(UserWarning, match="runs 2 workers"):
            pair = deploy.kubernetes.worker_group(SETUP, stored, "pair", gpus=2)
        kubernetes.apply(
            pair,
            deploy.kubernetes.worker_group(SETUP, stored, "cpu", gpus=0),
            # The node has no such instance, so this only goes as far as the CRD.
            deploy.kubernetes.worker_group(
                SETUP, stored, "mig", mig="1g.10gb", n_workers=0
            ),
        )
        return before, gather(client, 4), kubernetes.pods()


async def _stored_manifest():
    from dask_kubernetes.operator._objects import DaskCluster

    return (await DaskCluster.get("a")).to_dict()


def test_the_operator_runs_gpu_groups_beside_a_cpu_group(kubernetes, simulator):
    before, after, pods = kubernetes.run(_cluster_with_groups)
    # The scheduler's Pod holds the GPU that no worker has.
    used = {worker["uuid"] for worker in after["workers"]} - {None}
    assert len(used) == 3
    assert used < set(simulator.uuids)
    on_gpus = check(after, used, cpu_workers=1)
    assert sorted(worker["memory"] for worker in on_gpus) == [2**29, 2**29, 2**30]
    assert {worker["env"]["OWN"] for worker in after["workers"]} == {"kept"}
    assert len({worker["uuid"] for worker in before["workers"]} - {None}) == 2

    for pod in pods:
        if "dask.org/workergroup-name" in pod["metadata"]["labels"]:
            volumes = {volume["name"] for volume in pod["spec"]["volumes"]}
            assert volumes >= {"dask-shm", "dask-spill"}

    placed = {
        pod["metadata"]["labels"].get("dask.org/workergroup-name", "scheduler"): (
            gpus_of(pod["spec"]["containers"][0]),
            any(t["key"] == "nvidia.com/gpu" for t in pod["spec"]["tolerations"]),
            pod["spec"].get("nodeSelector"),
        )
        for pod in pods
    }
    assert placed == {
        "scheduler": (1, True, POOL),
        "a-default": (1, True, POOL),
        "a-pair": (2, True, None),
        "a-cpu": (0, False, None),
    }
