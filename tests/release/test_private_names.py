"""Each private name of Dask that the package uses is there, or is missed clearly."""

import ast
import asyncio
import importlib
import re

import distributed
import pytest
from distributed import Nanny, Scheduler, SpecCluster, Worker

from dask_gpusetup import SetupError
from dask_gpusetup.compat import plugins, private, private_imports
from tests.harness import LOOPBACK
from tests.release.test_layout import PACKAGE

GUARDED = PACKAGE / "compat"
NAMES = {
    "worker": """_pending_plugins _startup_lock _ongoing_background_tasks _protocol
        handlers handle_scheduler start_periodic_callbacks execute
        plugin_add _handle_comm""",
    "worker.state": "data tasks executing long_running",
    "worker.memory_manager": "data",
    "worker.data": "fast _slow_uncached cumulative_metrics",
    "worker.data.fast": "d",
    "worker.data._slow_uncached": "d weight_by_key",
    "nanny": "_protocol",
    "nanny.process": "init_result_q",
    "scheduler": """_replica_lock valid_workers check_idle_saturated
        decide_worker_rootish_queuing_disabled decide_worker_non_rootish""",
    "scheduler.http_application": "applications",
    "scheduler.plugins['shuffle']": "_calculate_worker_for",
    "cluster": """_adaptive _close _update_worker_status _correct_state_internal
        _wait_for_workers""",
    "frame.expr": "_meta",
    "module('dask').delayed(abs)": "_pure _nout",
    "module('distributed.utils')": "_forkserver_preload_set",
    "module('distributed.worker')": "DEFAULT_METRICS DEFAULT_STARTUP_INFORMATION",
    "module('distributed.dashboard.core')": "BokehApplication",
    "module('distributed.dashboard.scheduler')": "template_variables",
    "module('distributed.dashboard.components.scheduler')": "env BOKEH_THEME",
    "prometheus.PrometheusHandler": "_collector",
    "prometheus.WorkerMetricCollector(worker)": "server",
}


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def names_asked_for(path):
    """The names in a file's calls of `private`, also those that a loop supplies."""
    for node in nodes(path):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "private":
            if isinstance(name := node.args[1], ast.Constant):
                yield name.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "method_wrapped":
            yield node.args[1].value
        elif isinstance(node, ast.For) and re.search(
            r"private\([\w.]+, name\)", ast.unparse(node)
        ):
            constants = (n for n in ast.walk(node.iter) if isinstance(n, ast.Constant))
            yield from (constant.value for constant in constants)


def test_the_table_lists_just_the_names_in_use():
    users = {path: set(names_asked_for(path)) for path in PACKAGE.rglob("*.py")}
    assert [
        p for p in users if "private(" in p.read_text() and GUARDED not in p.parents
    ] == []
    assert set().union(*users.values()) == set(" ".join(NAMES.values()).split())


def test_every_name_is_there():
    import dask.dataframe as dd
    from distributed.http.worker.prometheus import core

    async def absent():
        quiet = {"dashboard": False, **LOOPBACK}
        async with (
            SpecCluster(
                scheduler={"cls": Scheduler, "options": quiet}, asynchronous=True
            ) as cluster,
            Worker(cluster.scheduler_address, memory_limit="1GB", **quiet) as worker,
            Nanny(cluster.scheduler_address, **quiet) as nanny,
        ):
            owners = {
                "cluster": cluster,
                "scheduler": cluster.scheduler,
                "worker": worker,
                "nanny": nanny,
                "frame": dd.from_dict({"x": [1]}, npartitions=1),
                "module": importlib.import_module,
                "prometheus": core,
            }
            return [
                f"{owner}.{name}"
                for owner, names in NAMES.items()
                for name in names.split()
                if not hasattr(eval(owner, dict(owners)), name)
            ]

    assert asyncio.run(absent()) == []


def test_a_task_can_be_said_to_produce_data():
    from dask._task_spec import Task

    assert Task("key", int, _data_producer=True).data_producer


def test_private_modules_are_imported_under_guard():
    unguarded = []
    for path in PACKAGE.rglob("*.py"):
        tree = nodes(path)
        guarded = [
            statement
            for node in tree
            if isinstance(node, ast.With)
            and ast.unparse(node.items[0]) == "private_imports()"
            for statement in node.body
        ]
        for node in tree:
            if isinstance(node, ast.ImportFrom) and node not in guarded:
                paths = (f"{node.module}.{alias.name}" for alias in node.names)
                unguarded += filter(
                    re.compile(r"(dask|distributed)\b.*\._").match, paths
                )
    assert unguarded == []


def test_a_name_that_has_gone_is_named_with_the_version_and_the_fix():
    with pytest.raises(SetupError, match=r"has no Worker\._gone.*Upgrade") as error:
        private(Worker, "_gone")
    assert distributed.__version__ in str(error.value)

    changed = r"has changed dask\._task_spec.*Gone.*Upgrade"
    with pytest.raises(SetupError, match=changed), private_imports():
        from dask._task_spec import Gone  # noqa: F401


def test_a_name_is_not_written_to_a_dask_that_would_ignore_it():
    with pytest.raises(SetupError, match=r"has no Worker\._pending_plugins"):
        plugins.add_starting_plugin(Worker.__new__(Worker), object())
