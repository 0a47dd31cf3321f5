"""``plan --for --worker-options``: what a site adds to each worker."""

# ruff: noqa: F811 (the fixture is imported)

import importlib
import os
import shutil
import subprocess
from pathlib import Path

import dask
import pytest
import yaml
from distributed import Client, LocalCluster, Security

from tests.harness import LOOPBACK
from tests.managers.rendering import (
    CLUSTERS,
    PYTHON,
    chart_workers,
    job_command,
    started_by,
    write_tools,
)
from tests.managers.test_manifests import parsed
from tests.managers.test_plan_for import plan
from tests.servers.host import add_name, listens, need_package, start, wait_for
from tests.servers.htcondor import htcondor  # noqa: F401
from tests.servers.node import run_container

TEXT = """it's "a" $(touch ran) `id` $5 ; # \\ --x ! größe\xa0a"""
SITE = f"""
local-directory: $SCRATCH/my dask
scheduler-file: ~/scheduler.json
interface: ib0
tls_cert: ${{CERTS:-/etc}}/a.pem
death-timeout: 300
memory-limit: 3 GB
dashboard: no
env:
  TEXT: |-
    {TEXT}
  TYPED: 010
  BOTH: ${{TYPED}}$$TYPED
"""
PODS = """
namespace: ml
local-directory: $FAST/dask
nthreads: 3
dashboard: false
env:
  FAST: /ssd
  TOKEN: {secretKeyRef: {name: hf, key: token, optional: true}}
  HEADER: $$(A) $TOKEN
volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
volumeMounts: [{name: data, mountPath: /data, readOnly: true}]
"""


@pytest.fixture
def plan_with(tmp_path):
    def run(manager, text, *flags):
        (tmp_path / "site.yaml").write_text(text)
        return plan(manager, "--worker-options", str(tmp_path / "site.yaml"), *flags)

    return run


@pytest.fixture
def configure(tmp_path):
    """Set a batch system's config. Its jobs then only show what they were given."""
    need_package("dask_jobqueue", "dask-jobqueue")
    importlib.import_module("dask_jobqueue")  # Its defaults must outlast the block.
    write_tools(tmp_path, python=PYTHON)

    def config(system, **own):
        own["python"] = str(tmp_path / "python")
        return dask.config.set({f"jobqueue.{system}.{k}": v for k, v in own.items()})

    return config


def options_of(words):
    """The worker's options as Dask reads them, if none is there twice."""
    names = [w.split("=")[0].replace("--no-", "--") for w in words if w[:2] == "--"]
    assert len(names) == len(set(names)), words
    return parsed({"args": words})


@pytest.mark.parametrize("system", CLUSTERS)
def test_a_job_expands_variables_and_nothing_else(
    plan_with, configure, tmp_path, system
):
    (tmp_path / "a.pem").touch()
    before = ["--nthreads", "2", "--death-timeout 5", "--resources 'A=1 B=2'"]
    with configure(system, interface="eth0", worker_extra_args=before):
        script = plan_with(system, SITE, "--gpus=2", "--cores=16").stdout
    assert "DASK_SCHEDULER_ADDRESS" not in script
    job = {"SCRATCH": "/a b", "HOME": "/me", "CERTS": str(tmp_path)}
    env, words = started_by(*job_command(script), env=job)
    wanted = {
        "scheduler": None,
        "local_directory": "/a b/my dask",
        "scheduler_file": "/me/scheduler.json",
        "interface": "ib0",
        "tls_cert": f"{tmp_path}/a.pem",
        "death_timeout": "300",
        "memory_limit": "3 GB",
        "dashboard": False,
        "nthreads": 2,
        "n_workers": "2",
        "resources": "A=1 B=2",
    }
    found = options_of(words)
    assert {name: found[name] for name in wanted} == wanted
    assert (env["TEXT"], env["TYPED"], env["BOTH"]) == (TEXT, "010", "010$TYPED")

    command = job_command(script)
    lacking = subprocess.run(command, env={"HOME": "/me"}, capture_output=True)
    assert lacking.returncode
    assert b"SCRATCH" in lacking.stderr


@pytest.mark.skipif(not shutil.which("tcsh"), reason="tcsh is not installed")
def test_a_csh_job_does_too(plan_with, configure, tmp_path):
    with configure("slurm", shebang=f"#!{shutil.which('tcsh')}"):
        site = yaml.dump({"env": {"TEXT": f"$A {TEXT}!x"}})
        write_tools(tmp_path, job=plan_with("slurm", site).stdout)
    job = {"A": "a", "DASK_SCHEDULER_ADDRESS": "b:1"}
    env, words = started_by(tmp_path / "job", env=job)
    assert (env["TEXT"], options_of(words)["scheduler"]) == (f"a {TEXT}!x", "b:1")
    assert env["GPUSETUP_JOB_START"].isdecimal()


@pytest.mark.parametrize("system", CLUSTERS)
def test_no_option_is_printed_twice(configure, system):
    with configure(system):
        script = plan(system, "--gpus=2", "--cores=16", "--scheduler=a:1").stdout
    assert options_of(started_by(*job_command(script))[1])["nthreads"] == 1


def test_a_job_asks_for_a_core_for_each_thread(plan_with):
    assert "--cpus-per-task=6" in plan_with("slurm", "nthreads: 3", "--gpus=2").stdout


def test_a_cpu_group_has_the_options_but_not_the_sizes(plan_with):
    site = "nthreads: 3\ninterface: ib0\nenv: {A: b}"
    text = plan_with("slurm", site, "--cpu-jobs=1").stdout
    counts = [text.count(part) for part in ("--nthreads 3", "--interface ib0", "A=b")]
    assert counts == [1, 2, 2]


@pytest.mark.parametrize("manager", ["kubernetes", "helm"])
def test_pods_get_a_namespace_volumes_and_variables(plan_with, manager):
    text = plan_with(manager, PODS, "--cpu-jobs=1", "--image=a:1").stdout
    assert text.count("--nthreads") == 1
    if manager == "helm":
        assert "--namespace ml" in text.splitlines()[0]
        pods = chart_workers(yaml.safe_load(text), "dask")[::-1]
    else:
        made = list(yaml.safe_load_all(text))
        assert [each["metadata"]["namespace"] for each in made] == ["ml", "ml"]
        pods = [each["spec"]["worker"]["spec"] for each in made]
        options_of(pods[0]["containers"][0]["args"])
    given = yaml.safe_load(PODS)
    for pod, cpus in zip(pods, ("3", "1"), strict=True):
        [container] = pod["containers"]
        assert container["resources"]["requests"] == {"cpu": cpus}
        found = parsed(container)
        assert (found["local_directory"], found["dashboard"]) == ("/ssd/dask", False)
        assert container["env"][1:3] == [
            {"name": "TOKEN", "valueFrom": given["env"]["TOKEN"]},
            {"name": "HEADER", "value": "$$(A) $(TOKEN)"},
        ]
        assert pod["volumes"][0] == given["volumes"][0]
        own, *_, spill = container["volumeMounts"]
        assert own == given["volumeMounts"][0]
        assert spill["mountPath"] == "/ssd/dask/dask-scratch-space"


@pytest.mark.parametrize(
    ("arguments", "site", "message"),
    [
        ("slurm", "interfce: ib0", "Did you mean 'interface'?"),
        ("slurm", "--interface ib0", "has no options"),
        ("slurm", "", "has no options"),
        ("slurm", "a: [", "cannot be read as YAML"),
        ("slurm", "host: a\nhost: b", "'host' is given twice"),
        ("slurm", "nanny: true\nno-nanny: true", "repeats 'nanny'"),
        ("slurm", "nanny: maybe", "Write true or false"),
        ("slurm", "interface:", "has no value"),
        ("slurm", "interface: [a, b]", "one line of plain text"),
        ("slurm", 'interface: "a\\nb"', "one line of plain text"),
        ("slurm", "interface: ${A:-$(id)}", "Write a variable like"),
        ("slurm", "nthreads: many", "nthreads='many'"),
        ("slurm", "memory-limit: lots", "memory-limit is 'lots'. Write it like"),
        ("kubernetes", "death-timeout: soon", "Write it like 60s"),
        ("slurm", "worker-port: 9-10", "Write it like 9000:9100"),
        ("slurm --gpus 2", "worker-port: 9000", "like 9000:9001"),
        ("slurm", "host: a\ninterface: b", "only one of host and interface"),
        ("slurm", "resources: A=1", "--resources"),
        ("slurm", "env: [A=b]", "Write it like"),
        ("slurm", "env: {A;id: b}", "no variable's name"),
        ("slurm", "env: {DASK_GPUSETUP__RMM_POOL__SIZE: 1}", "part of the set-up"),
        ("pbs", "namespace: ml", "namespace is written for Pods"),
        ("pbs", "env: {A: {secretKeyRef: a}}", "A is written for Pods"),
        ("slurm --scheduler a:1", "scheduler-file: a", "contradicts"),
        ("slurm --scheduler a:1", "tls-key: a", "Start the address with tls://"),
        ("kubernetes", "local-directory: $TMPDIR", "no shell to expand $TMPDIR"),
        ("kubernetes", "namespace: My_Own", "not a Kubernetes name"),
        ("kubernetes", "volumes: [{name: a}]", "in both volumes and volumeMounts"),
        ("kubernetes", "volumeMounts: [{name: a}]", "name and mountPath"),
        ("kubernetes", "name: a", "the same for all Pods"),
        ("helm", "tls-key: a", "not on TLS"),
        ("gcp", "", "--worker-options means nothing for gcp"),
    ],
)
def test_a_bad_file_is_refused(plan_with, arguments, site, message):
    manager, *flags = arguments.split()
    done = plan_with(manager, site, *flags)
    assert (done.exit_code, done.stdout) == (1, "")
    assert message in done.stderr


def test_a_missing_file_is_named(tmp_path):
    assert "No such file" in plan("pbs", f"--worker-options={tmp_path}/a").stderr


def _pods_on_tls(spec, security):
    add_name("dask-scheduler")
    worker, scheduler = (
        spec[role]["spec"]["containers"][0] for role in ("worker", "scheduler")
    )
    worker["env"].append({"name": "DASK_WORKER_NAME", "value": "a"})
    pods = [
        start("scheduler", *scheduler["args"]),
        run_container("worker", worker, ["0"]),
    ]
    wait_for(lambda: listens(8786), "the scheduler", *pods)
    with Client("tls://127.0.0.1:8786", security=security, timeout=120) as client:
        return list(wait_for(client.nthreads, "the worker", *pods))


@pytest.mark.slow
def test_pods_with_tls_files_form_a_cluster_on_tls(host, plan_with, tmp_path):
    security = Security.temporary()
    (tmp_path / "cert").write_text(security.tls_worker_cert)
    (tmp_path / "key").write_text(security.tls_worker_key)
    site = {
        **{f"tls-{name}": f"{tmp_path}/cert" for name in ("ca-file", "cert")},
        "tls-key": f"{tmp_path}/key",
        "volumes": [{"name": name, "emptyDir": {}} for name in ("tls", "data")],
        "volumeMounts": [
            {"name": "tls", "mountPath": str(tmp_path)},
            {"name": "data", "mountPath": "/data"},
        ],
    }
    spec = yaml.safe_load(plan_with("kubernetes", yaml.dump(site)).stdout)["spec"]
    assert spec["scheduler"]["spec"]["volumes"] == site["volumes"][:1]
    [address] = host.run(_pods_on_tls, spec, security)
    assert address.startswith("tls://")


def _submit(server, script):
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster, Client(cluster) as client:
        env = {**os.environ, "DASK_SCHEDULER_ADDRESS": cluster.scheduler_address}
        Path("job").write_text(script)
        subprocess.run(["condor_submit", "error=job.log", "job"], env=env, check=True)
        client.wait_for_workers(1)
        return client.submit(lambda: dict(os.environ)).result()


@pytest.mark.slow
def test_htcondor_takes_no_text_for_a_macro(htcondor, simulator, plan_with):
    text = f"{TEXT} $(Cluster) $$$$(Name) $$ENV(HOME)"
    site = yaml.dump({"env": {"TEXT": text, "OWN": "$_CONDOR_SCRATCH_DIR/a"}})
    env = htcondor.run(_submit, plan_with("htcondor", site, "--walltime=1h").stdout)
    assert env["TEXT"] == text.replace("$$", "$")
    assert env["OWN"] == f"{env['_CONDOR_SCRATCH_DIR']}/a"
    assert env["GPUSETUP_JOB_START"].isdecimal()
