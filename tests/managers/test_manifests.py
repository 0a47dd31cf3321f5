"""Manifests for the operator and values for the chart, with no server."""

import pytest
from distributed.cli.dask_worker import main as stock_worker

from dask_gpusetup import ConfigError, DeviceAssignment, GPUSetup, RMMPool, deploy
from tests.managers.evidence import SETUP
from tests.managers.rendering import chart_workers, dask_cluster, on_gpus, setup_in

GPU = "nvidia.com/gpu"
TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
ROUTE = "--preload-nanny=dask_gpusetup"
MEMORY = {"limits": {"memory": "4Gi"}}
ONE_CPU = {"requests": {"cpu": "1"}}
GKE_TYPE = "cloud.google.com/gke-accelerator"
GKE_MIG = "cloud.google.com/gke-gpu-partition-size"
PRODUCT = "nvidia.com/gpu.product"
HINT = "dask-gpusetup/if-pending"

pytestmark = pytest.mark.filterwarnings("ignore:The Pod has no memory limit")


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
    assert container["resources"] == {
        "limits": {"memory": "4Gi", GPU: "2"},
        "requests": {"cpu": "2"},
    }
    assert container["args"] == [
        *("dask", "worker", ROUTE),
        *("--nworkers=2", "--nthreads=1", f"--memory-limit={2**31}"),
    ]
    assert setup_in(container["env"]) == on_gpus(SETUP)
    assert pod["tolerations"] == [TOLERATION]
    assert pod["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-L4"}
    assert made["spec"]["scheduler"]["spec"] == {
        "containers": [{"args": ["dask", "scheduler"], "resources": ONE_CPU}]
    }


def test_mig_instances_for_workers_and_scheduler():
    made = deploy.kubernetes.cluster_spec(
        SETUP, dask_cluster(), mig="1g.10gb", scheduler_gpus=1
    )
    for role in made["spec"].values():
        pod, container = parts(role)
        assert container["resources"] == {
            "limits": {"nvidia.com/mig-1g.10gb": "1"},
            **ONE_CPU,
        }
        assert pod["tolerations"] == [TOLERATION]


def test_a_request_gets_the_limit_that_kubernetes_insists_on():
    own = dask_cluster(resources={"requests": {GPU: 1}})
    _, container = parts(deploy.kubernetes.worker_spec(SETUP, own["spec"]["worker"]))
    assert container["resources"] == {
        "requests": {GPU: 1, "cpu": "1"},
        "limits": {GPU: "1"},
    }


def test_a_cpu_group_has_nothing_of_the_clusters_gpus():
    own = dask_cluster(resources=MEMORY, env=[{"name": "A", "value": "a"}])
    own["spec"]["worker"]["spec"]["nodeSelector"] = {"zone": "b"}
    made = deploy.kubernetes.cluster_spec(SETUP, own, node_selector={"pool": "gpu"})
    group = deploy.kubernetes.worker_group(SETUP, made, "cpu", gpus=0, env={"B": "b"})
    assert (group["metadata"], group["spec"]["cluster"]) == ({"name": "a-cpu"}, "a")
    pod, container = parts(group["spec"]["worker"])
    assert (pod["nodeSelector"], pod["tolerations"]) == ({"zone": "b"}, [])
    assert container["resources"] == MEMORY | ONE_CPU
    assert container["args"] == ["dask", "worker", ROUTE, f"--memory-limit={2**32}"]
    assert [entry["name"] for entry in container["env"][:2]] == ["A", "B"]
    assert [slot.device for slot in setup_in(container["env"]).slots()] == [None]


@pytest.mark.parametrize(
    ("container", "options", "message"),
    [
        ({"args": ["sh", "-c", "dask worker"]}, {}, "not Dask's own"),
        ({"args": ["dask-cuda-worker", "--rmm-pool-size"]}, {}, "requires an argument"),
        ({"args": ["dask-cuda-worker", "--rmm-pool-size=$(A)"]}, {}, "is not a size"),
        ({"resources": {"limits": {"memory": "1e400Gi"}}}, {}, "not a quantity"),
        ({}, {"gpus": 2, "pods_per_gpu": 4}, "may all be one GPU"),
        ({"args": ["dask-cuda-worker", "--enable-jit-unspill"]}, {}, "dropped"),
        ({}, {"pods_per_gpu": 0}, "pods_per_gpu=0"),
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
    assert setup_in(main["env"]) == on_gpus(SETUP)
    assert setup_in(mig["env"]) == on_gpus(other)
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


def operator_pod(container=(), **options):
    own = dask_cluster(**{"resources": MEMORY, **dict(container)})
    return deploy.kubernetes.cluster_spec(SETUP, own, **options)["spec"]["worker"]


def chart_pod(worker=(), **options):
    own = {"worker": {"resources": MEMORY, **dict(worker)}}
    return chart_workers(deploy.helm.values(SETUP, own, release="a", **options), "a")[0]


both = pytest.mark.parametrize("make", [operator_pod, chart_pod])


def parsed(container):
    """The command's flags, as Dask's own parser reads them."""
    words = [*container.get("command", []), *container["args"]]
    flags = [str(word) for word in words[words.index("worker") + 1 :]]
    return stock_worker.make_context("worker", flags).params


@pytest.mark.parametrize(
    ("command", "args", "stock"),
    [
        ([], ["dask-cuda-worker"], ["dask", "worker"]),
        ([], ["dask", "cuda", "worker"], ["dask", "worker"]),
        ([], ["dask", "gpusetup", "worker"], ["dask", "worker"]),
        (["/bin/dask-cuda-worker"], [], ["/bin/dask", "worker"]),
        (
            ["python", "-m", "dask"],
            ["cuda", "worker"],
            ["python", "-m", "dask", "worker"],
        ),
    ],
)
def test_a_gpu_launchers_command_is_converted(command, args, stock):
    flags = ["--rmm-pool-size", "10GB", "--name", "$(DASK_WORKER_NAME)", "--rmm-async"]
    flags += ["--memory-limit=auto", "--multiprocessing-method", "forkserver"]
    own = {"args": [*args, *flags], **({"command": command} if command else {})}
    _, container = parts(operator_pod(own))
    assert ("command" in container) == bool(command)
    assert [*container.get("command", []), *container["args"]][: len(stock)] == stock
    found = parsed(container)
    assert (found["name"], found["memory_limit"]) == ("$(DASK_WORKER_NAME)", f"{2**32}")
    assert setup_in(container["env"]) == on_gpus(SETUP | RMMPool("10GB", kind="async"))
    method = "DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD"
    assert {"name": method, "value": "forkserver"} in container["env"]


def test_the_chart_and_a_gateway_convert_it_too():
    flags = ["--rmm-pool-size=0.5", "--memory-limit", "1GB"]
    own = {"image": {"dask_worker": "dask-cuda-worker"}, "extraArgs": flags}
    _, container = parts(chart_pod(own))
    assert parsed(container)["memory_limit"] == "1GB"
    gateway = deploy.gateway.options(SETUP, worker_cmd=["dask-cuda-worker", *flags])
    assert gateway["worker_cmd"] == ["dask", "worker", "--memory-limit", "1GB", ROUTE]
    for env in (container["env"], gateway["environment"]):
        assert setup_in(env) == on_gpus(SETUP | RMMPool(0.5))


@both
@pytest.mark.filterwarnings("ignore:Each Pod runs")
@pytest.mark.parametrize(
    ("resources", "options", "cpus"),
    [
        ({}, {"gpus": 0}, "1"),
        ({}, {"gpus": 2, "threads_per_worker": 3}, "6"),
        ({"limits": {"cpu": "500m"}}, {"gpus": 2}, "500m"),
        ({"limits": {"cpu": 8}, "requests": {"cpu": 3}}, {}, 3),
    ],
)
def test_a_pod_asks_for_cpus(make, resources, options, cpus):
    _, container = parts(make({"resources": resources}, **options))
    assert container["resources"]["requests"] == {"cpu": cpus}


@pytest.mark.filterwarnings("ignore:Each Pod runs")
def test_a_groups_cpus_are_its_own():
    made = deploy.kubernetes.cluster_spec(SETUP, dask_cluster(), gpus=4)
    pods = [deploy.kubernetes.worker_group(SETUP, made, "b", gpus=2)["spec"]["worker"]]
    values = deploy.helm.values(SETUP, release="a", gpus=4)
    values = deploy.helm.with_group(
        SETUP, values, "b", resources={"limits": {"cpu": 3}}
    )
    pods += chart_workers(values, "a")
    asked = [parts(pod)[1]["resources"]["requests"]["cpu"] for pod in pods]
    assert asked == ["2", "4", "3"]
    assert values["scheduler"] == {"resources": ONE_CPU}


def mounted(pod):
    pod, container = parts(pod)
    volumes = {volume["name"]: volume.get("emptyDir") for volume in pod["volumes"]}
    return {m["mountPath"]: volumes[m["name"]] for m in container["volumeMounts"]}


@both
@pytest.mark.parametrize("gpus", [0, 1])
def test_a_pod_has_shared_memory_and_a_volume_where_dask_spills(make, gpus):
    assert mounted(make(gpus=gpus)) == {
        "/dev/shm": {"medium": "Memory"},
        "/tmp/dask-scratch-space": {},
    }
    own = {"env": [{"name": "DASK_TEMPORARY_DIRECTORY", "value": "/big/"}]}
    assert "/big/dask-scratch-space" in mounted(make(own, gpus=gpus))


def test_the_users_own_volumes_are_not_covered():
    mounts = [{"name": "own", "mountPath": path} for path in ("/dev/shm", "/ssd")]
    own = {
        "mounts": {"volumes": [{"name": "own"}], "volumeMounts": mounts},
        "extraArgs": ["--local-directory", "/ssd/dask"],
    }
    assert mounted(chart_pod(own)) == {"/dev/shm": None, "/ssd": None}


@both
@pytest.mark.parametrize(
    ("options", "resource", "labels"),
    [
        ({"gpu_type": "NVIDIA-L4"}, GPU, {PRODUCT: "NVIDIA-L4"}),
        ({"gpu_type": "nvidia-l4"}, GPU, {GKE_TYPE: "nvidia-l4"}),
        ({"mig": "1g.5gb"}, "nvidia.com/mig-1g.5gb", {}),
        (
            {"mig": "1g.5gb", "gpu_type": "A100-MIG-1g.5gb"},
            GPU,
            {PRODUCT: "A100-MIG-1g.5gb"},
        ),
        (
            {"mig": "1g.5gb", "gpu_type": "nvidia-tesla-a100"},
            GPU,
            {GKE_TYPE: "nvidia-tesla-a100", GKE_MIG: "1g.5gb"},
        ),
    ],
)
def test_a_pod_asks_in_the_words_of_its_cluster(make, options, resource, labels):
    pod, container = parts(make(**options))
    assert container["resources"]["limits"] == {"memory": "4Gi", resource: "1"}
    assert pod.get("nodeSelector", {}) == labels


@pytest.mark.parametrize(
    ("options", "hint"),
    [({"mig": "1g.5gb"}, "strategy mixed"), ({"gpu_type": "NVIDIA-L4"}, "On GKE")],
)
def test_a_pod_that_may_stay_pending_says_why_and_its_cpu_group_does_not(options, hint):
    made = deploy.kubernetes.cluster_spec(SETUP, dask_cluster(), **options)
    assert hint in made["spec"]["worker"]["metadata"]["annotations"][HINT]
    group = deploy.kubernetes.worker_group(SETUP, made, "cpu", gpus=0)
    assert group["spec"]["worker"]["metadata"]["annotations"] == {}
    values = deploy.helm.values(SETUP, release="a", **options)
    assert hint in values["worker"]["annotations"][HINT]


def test_a_scheduler_on_gkes_mig_has_no_gpu_monitor():
    made = deploy.kubernetes.cluster_spec(
        SETUP, dask_cluster(), mig="1g.5gb", gpu_type="nvidia-a100", scheduler_gpus=1
    )
    [variable] = parts(made["spec"]["scheduler"])[1]["env"]
    assert variable == {"name": "DASK_DISTRIBUTED__DIAGNOSTICS__NVML", "value": "False"}


@both
@pytest.mark.parametrize(
    "options",
    [
        {"pods_per_gpu": 4},
        {"node_selector": {"nvidia.com/gpu.replicas": "4"}},
        {"node_selector": {"cloud.google.com/gke-max-shared-clients-per-gpu": "4"}},
    ],
)
def test_a_time_sliced_pod_runs_one_worker_on_its_share(make, options):
    _, container = parts(make(**options))
    assert setup_in(container["env"]).get(DeviceAssignment).workers_per_gpu == 4
    assert "--nworkers" not in str(container["args"])


@both
@pytest.mark.parametrize(
    ("own", "options"),
    [
        ({}, {"gpu_type": "Tesla-T4-SHARED"}),
        ({}, {"node_selector": {"nvidia.com/gpu.sharing-strategy": "time-slicing"}}),
        ({"resources": {"limits": {f"{GPU}.shared": 1, "memory": "1Gi"}}}, {}),
    ],
)
def test_a_shared_gpu_of_unknown_share_gets_a_warning(make, own, options):
    with pytest.warns(UserWarning, match="Give pods_per_gpu"):
        make(own, **options)


@pytest.mark.parametrize("flags", [["--nworkers", "2"], ["--nworkers=auto"]])
def test_the_users_own_worker_count_gets_the_scale_down_warning(flags, recwarn):
    operator_pod({"args": ["dask", "worker", "--nworkers=1"]}, gpus=2)
    assert not recwarn
    with pytest.warns(UserWarning, match="can only scale down Pods that run one"):
        operator_pod({"args": ["dask", "worker", *flags]})


def test_no_worker_gets_the_charts_default_memory_because_of_a_gpu():
    def sizes(values):
        pods = [parsed(parts(pod)[1]) for pod in chart_workers(values, "a")]
        return [(flags["nthreads"], flags["memory_limit"]) for flags in pods]

    cpu = deploy.helm.values(SETUP, release="a", gpus=0)
    with pytest.warns(UserWarning, match="no memory limit"):
        values = deploy.helm.with_group(SETUP, cpu, "b", gpus=2)
    assert sizes(values) == [(0, "auto"), (1, "0.5")]
    values = deploy.helm.values(SETUP, release="a")
    values = deploy.helm.with_group(SETUP, values, "b", gpus=0)
    assert sizes(values) == [(1, "1.0"), (0, "1.0")]
    own = {"worker": {"default_resources": {"memory": "8GiB"}}}
    values = deploy.helm.values(SETUP, own, release="a", gpus=2)
    assert sizes(values) == [(1, f"{2**32}")]
