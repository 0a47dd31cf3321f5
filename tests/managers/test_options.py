"""What all the managers' functions promise about the user's own arguments."""

import copy
import inspect
import subprocess
import sys

import dask
import pytest
from distributed import Worker

from dask_gpusetup import (
    ConfigError,
    DeviceAssignment,
    GPUSetup,
    RMMPool,
    UCXConfig,
    deploy,
)
from tests.managers.evidence import SETUP
from tests.managers.rendering import cluster_class, dask_cluster, on_gpus, setup_in
from tests.servers.host import need_package

# The first two are spelt as the functions would spell them.
FLAGS = ["--preload=dask_gpusetup", "--nthreads=3", "--preload=own", "--resources=A=1"]
ENV = {"A": "a"}
POD_ENV = [{"name": "A", "value": "a"}]
NANNY = {"env": ENV, "preload": ["own"], "resources": {"A": 1}, "nthreads": 3}
NANNY |= {"preload_nanny": ["own"]}
JOB = {"memory": "4GiB", "worker_extra_args": FLAGS, "job_script_prologue": ["own"]}
CLOUD = {"env_vars": ENV, "worker_options": NANNY, "extra_bootstrap": ["own"]}

pytestmark = pytest.mark.filterwarnings(
    "ignore:The Pod has no memory limit", "ignore:The machines would run Ubuntu"
)


def keywords(function):
    return lambda setup, own: function(setup, **own)


def jobs(system):
    return lambda setup, own: deploy.jobqueue.options(
        setup, cluster_class(system), **own
    )


CASES = {
    "slurm": (jobs("slurm"), JOB | {"job_extra_directives": ["--exclusive"]}),
    "pbs": (jobs("pbs"), JOB | {"job_extra_directives": ["-V"]}),
    "lsf": (jobs("lsf"), JOB | {"job_extra_directives": ["-x"]}),
    "sge": (jobs("sge"), JOB | {"resource_spec": "h_vmem=4G"}),
    "htcondor": (jobs("htcondor"), JOB | {"job_extra_directives": {"a": "b"}}),
    "runner": (keywords(deploy.jobqueue.runner_options), {"worker_options": NANNY}),
    "mpi": (keywords(deploy.mpi.options), {"worker_options": NANNY}),
    "ssh": (keywords(deploy.ssh.options), {"worker_options": NANNY}),
    "spec": (
        keywords(deploy.spec.options),
        {"worker": {"options": NANNY}, "workers": {"own": {"cls": Worker}}},
    ),
    "kubernetes": (
        deploy.kubernetes.worker_spec,
        dask_cluster(args=["dask", "worker", *FLAGS], env=POD_ENV)["spec"]["worker"],
    ),
    "helm": (
        lambda setup, own: deploy.helm.values(setup, own, release="a"),
        {
            "worker": {"extraArgs": FLAGS, "env": POD_ENV, "tolerations": [ENV]},
            "jupyter": {"env": None},
        },
    ),
    "gateway": (
        keywords(deploy.gateway.options),
        {"worker_cmd": ["dask", "worker", *FLAGS], "environment": ENV},
    ),
    "gcp": (
        keywords(deploy.cloudprovider.gcp_options),
        CLOUD | {"worker_gpu_type": "nvidia-l4", "scheduler_ngpus": 1},
    ),
    "ec2": (
        keywords(deploy.cloudprovider.ec2_options),
        CLOUD | {"instance_type": "g5.xlarge", "docker_args": "--own"},
    ),
    "dask-yarn": (
        keywords(deploy.yarn.options),
        {"worker_env": ENV, "worker_options": NANNY},
    ),
}


def within(own, made):
    """Whether ``made`` has all of ``own``, with the items of a list in their order."""
    if isinstance(own, dict):
        return all(key in made and within(own[key], made[key]) for key in own)
    if isinstance(own, list):
        rest = iter(made)
        return all(any(within(item, other) for other in rest) for item in own)
    return own == made


@pytest.mark.parametrize("case", CASES)
def test_the_users_arguments_are_neither_replaced_nor_changed(case):
    make, own = CASES[case]
    given = copy.deepcopy(own)
    made = make(SETUP, given)
    assert given == own
    assert within(own, made), made


@pytest.mark.parametrize("case", sorted(CASES.keys() - {"spec"}))
def test_a_second_setup_takes_the_place_of_the_first(case):
    make, own = CASES[case]
    assert make(SETUP, make(GPUSetup(RMMPool(0.5)), own)) == make(SETUP, own)


@pytest.mark.parametrize("case", CASES)
def test_a_piece_is_not_a_setup(case):
    make, own = CASES[case]
    with pytest.raises(ConfigError, match="not a GPUSetup"):
        make(RMMPool(0.5), own)


# SpecCluster's nannies and MPI's ranks load the script that has the class.
@pytest.mark.parametrize("case", sorted(CASES.keys() - {"spec", "mpi", "runner"}))
def test_what_is_defined_in_main_is_refused(case, monkeypatch):
    make, own = CASES[case]
    local = type("Local", (RMMPool,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Local", local, raising=False)
    for piece in (local(0.5), RMMPool(0.5, upstream="__main__:Local")):
        with pytest.raises(ConfigError, match="Local is defined in __main__"):
            make(GPUSetup(piece), own)


@pytest.mark.parametrize("case", CASES)
def test_ucx_transports_need_a_scheduler_on_ucx(case, recwarn):
    make, own = CASES[case]
    setup, message = SETUP | UCXConfig(nvlink=True), "asks for UCX transports"

    def speaking(protocol):
        address = [{"name": "DASK_SCHEDULER_ADDRESS", "value": f"{protocol}://a:1"}]
        return {
            "spec": own | {"scheduler": {"options": {"protocol": protocol}}},
            "runner": {"scheduler_options": {"protocol": protocol}},
            "ssh": {"scheduler_options": {"protocol": protocol}},
            "kubernetes": dask_cluster(env=address)["spec"]["worker"],
            "helm": {"worker": {"custom_scheduler_url": f"{protocol}://a:1"}},
        }.get(case, own | {"protocol": f"{protocol}://"})

    with pytest.raises(ConfigError, match=message):
        make(setup, speaking("tcp"))
    if case not in ("gateway", "dask-yarn"):  # These have no choice.
        make(setup, speaking("ucx"))
        assert not [found for found in recwarn if message in str(found.message)]
    if case not in ("gateway", "dask-yarn", "kubernetes", "helm"):
        with pytest.warns(UserWarning, match=message):
            make(setup, own)


@pytest.mark.parametrize("make", [deploy.ssh.options, deploy.spec.options])
def test_only_a_host_that_was_said_to_have_gpus_requires_one(make):
    def assignment(**own):
        made = make(GPUSetup(DeviceAssignment(when_full="cpu")), **own)
        options = made.get("worker_options") or made["worker"]["options"]
        return setup_in(options["env"]).get(DeviceAssignment)

    assert assignment(gpus=1).require_gpu
    assert not assignment().require_gpu


def test_an_excluded_gpu_gets_no_worker():
    made = deploy.ssh.options(GPUSetup(DeviceAssignment(exclude=[0, 7])), gpus=4)
    assert made["worker_options"]["n_workers"] == 3


def test_a_yarn_application_keeps_the_users_parts():
    own = {"env": ENV, "files": {"a": "b"}, "worker_args": FLAGS, "queue": "gpu"}
    own |= {"services": {"own": {"script": "true"}}}
    given = copy.deepcopy(own)
    made = deploy.yarn.application(SETUP, gpus=2, memory="4GiB", archive="e", **given)
    assert given == own
    assert within({key: own[key] for key in ("queue", "services")}, made)
    worker = made["services"]["dask.worker"]
    assert within({"env": ENV, "files": {"a": "b", "environment": "e"}}, worker)
    assert worker["resources"] == {"vcores": 2, "memory": 4096, "gpus": 2}
    assert " ".join(FLAGS) in worker["script"]
    assert "--nthreads=1" not in worker["script"]


def test_dask_yarn_divides_a_container_among_its_workers():
    made = deploy.yarn.options(SETUP, gpus=2, worker_memory="4GiB")
    assert setup_in(made.pop("worker_env")) == on_gpus(SETUP)
    assert made == {
        "worker_memory": "4GiB",
        "worker_gpus": 2,
        "worker_class": "dask_gpusetup.GPUWorkers",
        "worker_options": {"nthreads": 1, "memory_limit": 2**31},
    }


def test_ssh_divides_the_memory_of_a_host_that_is_named_twice():
    made = deploy.ssh.options(SETUP, gpus=2, hosts=["head", "a", "a"])
    assert within({"n_workers": 2, "memory_limit": 0.25}, made["worker_options"])


def test_cloud_options_are_ones_that_the_clusters_take():
    need_package("dask_cloudprovider", "dask-cloudprovider[aws,gcp]")
    from dask_cloudprovider.aws import EC2Cluster
    from dask_cloudprovider.gcp import GCPCluster
    from dask_cloudprovider.generic.vmcluster import VMCluster

    with pytest.warns(UserWarning, match="scheduler_ngpus=1"):
        gcp = deploy.cloudprovider.gcp_options(SETUP, gpus=2, gpu_type="nvidia-l4")
    with pytest.warns(UserWarning, match="scheduler_instance_type="):
        ec2 = deploy.cloudprovider.ec2_options(SETUP, worker_instance_type="g5.xlarge")
    for cls, made in ((GCPCluster, gcp), (EC2Cluster, ec2)):
        taken = {n for c in (cls, VMCluster) for n in inspect.signature(c).parameters}
        assert made.keys() <= taken
        # Both refuse a shared argument beside its separate forms.
        assert not made.keys() & {"ngpus", "gpu_type", "instance_type"}
    assert (gcp["worker_ngpus"], gcp["scheduler_ngpus"]) == (2, 0)

    with (
        dask.config.set({"cloudprovider.gcp.ngpus": 1}),
        pytest.raises(ConfigError, match="rules out other values"),
    ):
        deploy.cloudprovider.gcp_options(SETUP, worker_ngpus=2, gpu_type="nvidia-l4")


@pytest.mark.parametrize(
    ("function", "own", "message"),
    [
        (deploy.ssh.options, {"worker_options": {"name": "it's"}}, "has a ' in it"),
        (deploy.ssh.options, {"worker_class": "distributed.Worker"}, "not a Nanny"),
        (deploy.spec.options, {"workers": {"gpu-0": {}}, "gpus": 1}, "Rename your"),
        (deploy.gateway.options, {"gpus": 2}, "runs one worker"),
        (deploy.gateway.options, {"worker_cmd": "own-worker"}, "not Dask's own"),
        (deploy.cloudprovider.gcp_options, {}, "no type"),
        (deploy.cloudprovider.ec2_options, {"instance_type": "m5.large"}, "no GPU"),
        (deploy.yarn.application, {"memory": "lots"}, "not a size"),
        (deploy.yarn.application, {"memory": "1GiB", "worker_args": "-v"}, "a list"),
    ],
)
def test_bad_options_are_refused(function, own, message):
    with pytest.raises(ConfigError, match=message):
        function(SETUP, **own)


@pytest.mark.parametrize(
    ("assignment", "gpus"),
    [(DeviceAssignment([0, 1]), 1), (DeviceAssignment(require_gpu=True), 0)],
)
def test_a_setup_that_needs_more_gpus_is_refused(assignment, gpus):
    with pytest.raises(ConfigError, match=f"gpus={gpus} contradicts DeviceAssignment"):
        deploy.ssh.options(GPUSetup(assignment), gpus=gpus)


def test_no_manager_is_a_dependency():
    code = """
import sys
from dask_gpusetup import deploy
modules = [getattr(deploy, name) for name in deploy.__all__]
print(*{name.partition(".")[0] for name in sys.modules})
"""
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    managers = {"jobqueue", "kubernetes", "cloudprovider", "gateway_server", "mpi"}
    assert "dask_gpusetup" in imported
    assert not {"skein", "asyncssh", *(f"dask_{m}" for m in managers)} & {*imported}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rmm-pool-siz 1GB", "'--rmm-pool-siz'.*Did you mean '--rmm-pool-size'"),
        ("--gpu-profile pool", "--gpu-profile.*from_profile"),
    ],
)
def test_a_converted_command_with_which_no_worker_could_start(flags, message):
    with pytest.raises(ConfigError, match=message):
        deploy.gateway.options(SETUP, worker_cmd=f"dask gpusetup worker {flags}")


def test_a_converted_command_keeps_the_flags_of_dask_and_of_a_preload():
    for flags in ("--no-dashboard --pid-file=p", "--preload own --own-flag"):
        made = deploy.gateway.options(SETUP, worker_cmd=f"dask cuda worker {flags}")
        assert made["worker_cmd"][:-1] == ["dask", "worker", *flags.split()]
