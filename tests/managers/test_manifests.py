"""Manifests for the operator and values for the chart, with no server."""

import pytest

from dask_gpusetup import ConfigError, GPUSetup, deploy
from tests.managers.evidence import SETUP
from tests.managers.rendering import chart_workers, dask_cluster, setup_in

GPU = "nvidia.com/gpu"
TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
ROUTE = "--preload-nanny=dask_gpusetup"
MEMORY = {"limits": {"memory": "4Gi"}}


def parts(role):
    """A role's Pod and its container."""
    pod = role.get("spec", role)
    return pod, pod["containers"][0]


def test_workers_get_gpus_and_the_scheduler_none():
    with pytest.warns(UserWarning, match="Each Pod runs 2 workers"):
        made = deploy.kubernetes.cluster_spec(
            SETUP, dask_cluster(resources=MEMORY), gpus=2, gpu_type="NVIDIA-L4"
        )
    pod, container = parts(made["spec"]["worker"])
    assert container["resources"] == {"limits": {"memory": "4Gi", GPU: "2"}}
    assert container["args"] == [
        *("dask", "worker", ROUTE),
        *("--nworkers=2", "--nthreads=1", f"--memory-limit={2**31}"),
    ]
    assert setup_in(container["env"]) == SETUP
    assert pod["tolerations"] == [TOLERATION]
    assert pod["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-L4"}
    assert made["spec"]["scheduler"]["spec"] == {
        "containers": [{"args": ["dask", "scheduler"]}]
    }


def test_mig_instances_for_workers_and_scheduler():
    made = deploy.kubernetes.cluster_spec(
        SETUP, dask_cluster(), mig="1g.10gb", scheduler_gpus=1
    )
    for role in made["spec"].values():
        pod, container = parts(role)
        assert container["resources"] == {"limits": {"nvidia.com/mig-1g.10gb": "1"}}
        assert pod["tolerations"] == [TOLERATION]


def test_a_request_gets_the_limit_that_kubernetes_insists_on():
    own = dask_cluster(resources={"requests": {GPU: 1}})
    _, container = parts(deploy.kubernetes.worker_spec(SETUP, own["spec"]["worker"]))
    assert container["resources"] == {"requests": {GPU: 1}, "limits": {GPU: "1"}}


def test_a_cpu_group_has_nothing_of_the_clusters_gpus():
    own = dask_cluster(resources=MEMORY, env=[{"name": "A", "value": "a"}])
    own["spec"]["worker"]["spec"]["nodeSelector"] = {"zone": "b"}
    made = deploy.kubernetes.cluster_spec(SETUP, own, node_selector={"pool": "gpu"})
    group = deploy.kubernetes.worker_group(SETUP, made, "cpu", gpus=0, env={"B": "b"})
    assert (group["metadata"], group["spec"]["cluster"]) == ({"name": "a-cpu"}, "a")
    pod, container = parts(group["spec"]["worker"])
    assert (pod["nodeSelector"], pod["tolerations"]) == ({"zone": "b"}, [])
    assert container["resources"] == MEMORY
    assert container["args"] == ["dask", "worker", ROUTE, f"--memory-limit={2**32}"]
    assert [entry["name"] for entry in container["env"][:-1]] == ["A", "B"]
    assert [slot.device for slot in setup_in(container["env"]).slots()] == [None]


@pytest.mark.parametrize(
    ("container", "options", "message"),
    [
        ({"args": ["sh", "-c", "dask worker"]}, {}, "not Dask's own"),
        ({"args": ["dask-cuda-worker"]}, {}, "not Dask's own"),
        ({"env": {"A": "a"}}, {}, "is not a list"),
        ({"resources": {"limits": {GPU: 2}}}, {"gpus": 1}, "contradicts the 2"),
        ({"resources": {"limits": {GPU: 1}}}, {"mig": "1g.5gb"}, "contradicts the Pod"),
        ({"resources": {"limits": {"memory": "much"}}}, {}, "not a quantity"),
        ({}, {"gpus": 0, "gpu_type": "L4"}, "but gpus=0"),
    ],
)
def test_a_bad_pod_is_refused(container, options, message):
    with pytest.raises(ConfigError, match=message):
        deploy.kubernetes.cluster_spec(SETUP, dask_cluster(**container), **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("default", {}, "cluster's own workers"),
        ("Big_One", {}, "not a Kubernetes name"),
        ("b", {"env": {"A": 1}}, "names to text"),
        ("b", {"env": [{"name": "A", "value": "a"}]}, "names to text"),
    ],
)
def test_a_bad_group_is_refused(name, options, message):
    with pytest.raises(ConfigError, match=message):
        deploy.kubernetes.worker_group(SETUP, dask_cluster(), name, **options)


def test_the_charts_groups_have_their_own_gpus_and_setup():
    other = GPUSetup.from_profile("pool")
    own = {"worker": {"resources": MEMORY, "env": [{"name": "A", "value": "a"}]}}
    values = deploy.helm.values(SETUP, own, release="mine", gpus=2)
    values = deploy.helm.with_group(other, values, "mig", mig="1g.10gb")
    values = deploy.helm.with_group(SETUP, values, "cpu", gpus=0, extraArgs=["--own"])
    main, mig, cpu = (parts(pod)[1] for pod in chart_workers(values, "mine"))
    assert [c["resources"]["limits"][GPU] for c in (main, mig, cpu)] == ["2", "0", "0"]
    assert mig["resources"]["limits"]["nvidia.com/mig-1g.10gb"] == "1"
    assert (setup_in(main["env"]), setup_in(mig["env"])) == (SETUP, other)
    for container in (main, mig, cpu):
        assert container["args"][:2] == ["dask", "worker"]
        assert "mine-dask-scheduler:8786" in container["args"]
        assert container["env"][0] == {"name": "A", "value": "a"}
        assert ("--nworkers=2" in container["args"]) == (container is main)
    assert cpu["args"][-3:] == ["--own", ROUTE, f"--memory-limit={2**32}"]


@pytest.mark.parametrize(
    ("main", "group", "message"),
    [
        ({}, {"replicas": 0}, "ignores replicas=0"),
        ({}, {"env": {"A": "a"}}, "is not a list"),
        ({}, {"extraArgs": "--own"}, "is not a list"),
        ({"gpu_type": "L4"}, {"gpus": 0}, "main workers' node selector"),
    ],
)
def test_a_group_that_the_chart_would_get_wrong_is_refused(main, group, message):
    values = deploy.helm.values(SETUP, release="mine", **main)
    with pytest.raises(ConfigError, match=message):
        deploy.helm.with_group(SETUP, values, "b", **group)
