"""Whatever text a set-up holds, it reaches the worker through a real shell."""

import json
import os

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from dask_gpusetup import GPUSetup, ResourceTags, RMMPool, deploy
from tests.managers import rendering
from tests.managers.evidence import AWKWARD
from tests.managers.rendering import started_by as shell
from tests.servers.host import need_package

_MEMORY = {"limits": {"memory": "4Gi"}}
_TRAPS = [*"'\"$`\\ \t\n\r#;&|*~%:{}é🚀", "$(id)", "$HOME", "{{x}}", "''", ": "]
text = st.lists(
    st.sampled_from(_TRAPS) | st.characters(codec="utf-8", min_codepoint=1), min_size=1
).map("".join)
# Text that is written as it is, and that Dask's config may take for Python.
text |= st.text('a10,.e-/ "[]{}:=', min_size=1) | st.sampled_from(["None", "true"])


@pytest.fixture
def _tools(tmp_path, monkeypatch):
    rendering.write_tools(tmp_path, python=rendering.PYTHON, docker=rendering.DOCKER)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def through_yaml(data):
    return yaml.safe_load(yaml.safe_dump(data))


def through_job(setup, system):
    script = rendering.job_script(setup, system, python="python")
    return shell(*rendering.job_command(script))[0]


def through_pod(container):
    env = {entry["name"]: entry["value"] for entry in through_yaml(container)["env"]}
    return shell("python", env=env)[0]


def through_kubernetes(setup, _):
    made = deploy.kubernetes.cluster_spec(
        setup, rendering.dask_cluster(resources=_MEMORY)
    )
    return through_pod(made["spec"]["worker"]["spec"]["containers"][0])


def through_helm(setup, _):
    [pod] = rendering.chart_workers(
        deploy.helm.values(setup, {"worker": {"resources": _MEMORY}}, release="a"), "a"
    )
    return through_pod(pod["containers"][0])


def through_yarn(setup, _):
    [own] = setup.get(ResourceTags).extra
    made = deploy.yarn.application(setup, memory="1GiB", worker_args=[own])
    service = through_yaml(made)["services"]["dask.worker"]
    variables, arguments = shell("bash", "-c", service["script"], env=service["env"])
    assert own in arguments
    return variables


def through_ssh(setup, _):
    options = json.dumps(deploy.ssh.options(setup, gpus=1)["worker_options"])
    # This is all the quoting that SSHCluster does.
    return json.loads(shell("sh", "-c", f"python '{options}'")[1][0])["env"]


def through_cloud(setup, _):
    options = deploy.cloudprovider.ec2_options(
        setup, instance_type="g5.xlarge", ami="ami-1", security=False
    )
    cloud_init = rendering.cloud_init(options, "worker", gpu_instance=True)
    return shell("sh", "-c", rendering.docker_line(cloud_init))[0]


ROUTES = {
    **dict.fromkeys(rendering.CLUSTERS, through_job),
    "kubernetes": through_kubernetes,
    "helm": through_helm,
    "yarn": through_yarn,
    "ssh": through_ssh,
    "cloud": through_cloud,
}


@pytest.mark.usefixtures("_tools")
@pytest.mark.parametrize("manager", ROUTES)
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(tag=text, directory=text)
@example(tag=AWKWARD, directory=AWKWARD)
def test_any_text_arrives_intact(manager, tag, directory):
    if manager == "cloud":
        need_package("dask_cloudprovider", "dask-cloudprovider")
    setup = GPUSetup(ResourceTags({tag: 1}), RMMPool(0.5, log_directory=directory))
    arrived = rendering.setup_in(ROUTES[manager](setup, manager))
    assert arrived == rendering.on_gpus(setup)
