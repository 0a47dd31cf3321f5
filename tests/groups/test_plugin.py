"""How the scheduler plugin is installed, refused, turned off and removed."""

import pickle
import sys
import textwrap

import cloudpickle
import dask
import dask.array as da
import pytest
from distributed import Client, LocalCluster, Scheduler, SchedulerPlugin

from dask_gpusetup import (
    ConfigError,
    GPUSetup,
    SetupError,
    WorkerGroup,
    reserve_workers,
    restrict,
    worker_groups,
)
from dask_gpusetup.scheduling.install import install_here
from dask_gpusetup.scheduling.plugin import CONFIG_KEY, NAME
from tests.groups.work import GPU, group_name
from tests.harness import LOOPBACK, PRELOAD, wait_until

OFF = {CONFIG_KEY: False}
SCHEDULER = """
    import asyncio, sys
    from distributed import Scheduler

    sys.modules["dask_gpusetup"] = None

    async def main():
        async with Scheduler(
            host="127.0.0.1", port=0, dashboard=False,
            dashboard_address="127.0.0.1:0", scheduler_file=sys.argv[1],
        ) as scheduler:
            await scheduler.finished()

    asyncio.run(main())
"""


def without_package(cluster, file, env=None):
    """Start a scheduler that cannot import this package, and a worker with a set-up."""
    script = textwrap.dedent(SCHEDULER)
    scheduler = cluster.run(sys.executable, "-c", script, file, env=env)
    return scheduler, cluster.worker(*PRELOAD, "--scheduler-file", file, address=False)


def threaded(**scheduler_options):
    return LocalCluster(
        n_workers=0,
        processes=False,
        protocol="tcp://",
        scheduler_kwargs={"dashboard": False, **scheduler_options},
        **LOOPBACK,
    )


def test_a_scheduler_without_this_package_pays_only_for_what_is_used(
    cluster, simulator, warned, tmp_path
):
    def count_searches(dask_scheduler):
        module = sys.modules[type(dask_scheduler.plugins[NAME]).__module__]
        search, dask_scheduler.searches = module.restrict_tasks, []
        module.restrict_tasks = lambda *args: (
            dask_scheduler.searches.append(1) or search(*args)
        )

    def costs(dask_scheduler):
        hook = dask_scheduler.plugins[NAME].transition.__func__
        return len(dask_scheduler.searches), hook is not SchedulerPlugin.transition

    # Restricted with no client in sight, and pickled again by whoever unpickled it.
    cluster.client.close()
    early = pickle.loads(cloudpickle.dumps(restrict(lambda x: -x)))

    scheduler, _ = without_package(cluster, file := tmp_path / "scheduler.json")
    with Client(scheduler_file=file, timeout=120) as client:
        waiting = client.submit(abs, 1, resources={"gpu": 1})
        wait_until(warned, "the warning")
        assert "(did you mean 'GPU'?)" in warned()[0]
        waiting.cancel()

        client.run_on_scheduler(count_searches)
        assert da.ones(4, chunks=2).sum().compute() == 4
        assert client.run_on_scheduler(costs) == (0, False)
        assert client.submit(early, 1).result(timeout=120) == -1
        assert client.run_on_scheduler(costs) == (1, False)

        doubled = restrict(da.ones(4, chunks=2) * 2)
        assert client.compute(restrict(doubled.sum())).result(timeout=120) == 8
        reserve_workers(client)
        assert client.submit(restrict(abs), -1).result(timeout=120) == 1
    assert "Error" not in scheduler.output


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("GPUSETUP__SCHEDULER_PLUGIN", "off", "off in the scheduler's config"),
        (
            "DISTRIBUTED__SCHEDULER__BLOCKED_HANDLERS",
            "['run_function']",
            "refuses.*Allow run_function",
        ),
    ],
    ids=["off", "blocked"],
)
def test_a_scheduler_that_refuses_fails_no_worker(
    cluster, simulator, tmp_path, variable, value, cause
):
    file = tmp_path / "scheduler.json"
    _, worker = without_package(cluster, file, {f"DASK_{variable}": value})
    with Client(scheduler_file=file, timeout=120) as client:
        wait_until(lambda: "will not warn of missing resources" in worker.output)
        assert client.submit(abs, -1, resources=GPU).result(timeout=120) == 1
        with pytest.raises(SetupError, match=f"reserve_workers.. needs.*{cause}"):
            reserve_workers(client)
        with pytest.raises(RuntimeError, match="plugin must not be turned off"):
            client.submit(restrict(abs), -1).result(timeout=120)


def test_the_preload_makes_run_function_needless():
    with (
        threaded(preload=["dask_gpusetup"], blocked_handlers=["run_function"]) as local,
        local.get_client() as client,
    ):
        reserve_workers(client)
        worker_groups(local).add(WorkerGroup("gpu", count=1, resources=GPU))
        assert client.submit(restrict(group_name)).result() == "gpu"


def test_turned_off_here():
    with (
        dask.config.set(OFF),
        threaded(preload=["dask_gpusetup"]) as local,
        local.get_client() as client,
    ):
        with pytest.raises(SetupError, match=f"A worker group needs.*{CONFIG_KEY}"):
            worker_groups(local).add(WorkerGroup("cpu"))
        with pytest.raises(SetupError, match=CONFIG_KEY):
            reserve_workers(client)
        assert restrict(abs)(-1) == 1
        assert NAME not in local.scheduler.plugins
        assert (len(worker_groups(local)), "adapt" in vars(local)) == (0, False)


def test_workers_obey_their_own_config_and_their_launchers(cluster):
    setup = GPUSetup.from_profile("cpu")
    with dask.config.set(OFF):
        sent_off = setup.worker_options()["env"]
    sent_on = setup.worker_options()["env"]
    variable = {"DASK_GPUSETUP__SCHEDULER_PLUGIN": "false"}
    workers = [
        cluster.worker(*PRELOAD, env=sent_off),
        cluster.worker(*PRELOAD, env=sent_on | variable, nanny=True),
    ]
    wait_until(lambda: all("is turned off" in worker.output for worker in workers))
    cluster.wait_for(2)
    assert NAME not in cluster.scheduler.plugins
    cluster.worker(*PRELOAD, env=sent_on)
    wait_until(lambda: NAME in cluster.scheduler.plugins)


def test_a_key_that_would_be_ignored_is_refused():
    with pytest.raises(ConfigError, match="belongs to a cluster, not to a set-up"):
        GPUSetup.from_config({"scheduler-plugin": False})
    for config, message in [
        ({CONFIG_KEY: "never"}, "'never' is not a yes or a no"),
        ({"gpusetup.Scheduler-Plugin": False}, f"Write it as '{CONFIG_KEY}'"),
    ]:
        with dask.config.set(config), pytest.raises(ConfigError, match=message):
            GPUSetup.from_config()


def additions(scheduler):
    """The names in each place where the plugin adds something."""
    places = [scheduler.handlers, scheduler.periodic_callbacks, scheduler.plugins]
    places += [vars(scheduler), vars(scheduler.plugins["shuffle"])]
    return [{name for name, v in place.items() if v is not None} for place in places]


def test_unregistering_leaves_nothing_behind(threads, client):
    scheduler = threads.scheduler
    threads.new_spec["options"]["resources"] = GPU
    threads.scale(1)
    client.submit(abs, 0).result()
    before = [names - {"idle_since"} for names in additions(scheduler)]

    # Installed anew before the old plugin's timer has noticed that it was removed.
    async def replace():
        scheduler.remove_plugin(NAME)
        install_here(scheduler)

    reserve_workers(client)
    threads.sync(replace)
    assert client.submit(abs, -1).result() == 1
    reserve_workers(client)
    waiting = client.submit(abs, -2)
    wait_until(lambda: scheduler.unrunnable)
    timer = scheduler.periodic_callbacks[NAME]
    client.unregister_scheduler_plugin(NAME)
    assert waiting.result() == 2
    assert [names - {"idle_since"} for names in additions(scheduler)] == before
    assert not timer.is_running()


def test_groups_install_it_again_and_undo_their_own_patches():
    with threaded() as local, local.get_client() as client:
        gpu = worker_groups(local).add(WorkerGroup("gpu", resources=GPU))
        client.unregister_scheduler_plugin(NAME)
        gpu.adapt(maximum=1, interval=0.05)
        assert client.submit(group_name, resources=GPU).result() == "gpu"
    assert not {"adapt", "_close"} & set(vars(local))


def test_a_changed_scheduler_is_refused_before_any_task_meets_it(
    threads, client, monkeypatch
):
    with monkeypatch.context() as changed:
        changed.delattr(Scheduler, "worker_send")
        with pytest.raises(SetupError, match=r"has no Scheduler\.worker_send.*Upgrade"):
            reserve_workers(client)
    assert NAME not in threads.scheduler.plugins

    name = "decide_worker_rootish_queuing_disabled"
    monkeypatch.setattr(Scheduler, name, lambda self, ts, hint: None)
    with pytest.raises(SetupError, match=rf"parameters of {name} \(hint\).*Upgrade"):
        reserve_workers(client)
    assert "valid_workers" not in vars(threads.scheduler)


def test_the_plugin_of_another_version_is_named():
    with threaded() as local, local.get_client() as client:
        local.scheduler.add_plugin(SchedulerPlugin(), name=NAME)
        with pytest.raises(SetupError, match=r"has that of 0\.1.*one version"):
            reserve_workers(client)
        with pytest.raises(SetupError, match=r"has that of 0\.1"):
            worker_groups(local).add(WorkerGroup("a", GPUSetup(), count=0))
