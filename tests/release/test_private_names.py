"""Each private name of Dask that the package uses is there, or is missed clearly."""

import ast
import asyncio
import importlib
import re

import distributed
import pytest
from distributed import Nanny, Scheduler, SpecCluster, Worker

from dask_gpusetup import SetupError
from dask_gpusetup.compat import private, private_imports
from dask_gpusetup.routes.fail_closed import add_starting_plugin
from tests.conftest import ROOT
from tests.harness import LOOPBACK
from tests.release.test_layout import PACKAGE

NAMES = {
    "worker": """_pending_plugins _protocol _comms batched_send handle_stimulus
        _ongoing_background_tasks""",
    "worker._ongoing_background_tasks": "_ongoing_tasks",
    "worker.periodic_callbacks": "keep-alive",
    "worker.state": """data tasks executing long_running ready constrained
        in_flight_workers transfer_incoming_bytes""",
    "worker.memory_manager": "data",
    "worker.data": "fast _slow_uncached cumulative_metrics",
    "worker.data.fast": "d heavy order weights",
    "worker.data._slow_uncached": "d weight_by_key total_weight",
    "nanny": "_protocol",
    "nanny.process": "init_result_q Worker",
    "scheduler": """_replica_lock unrunnable queued running idle idle_task_count
        client_comms send_all worker_send handle_worker_status_change get_comm_cost
        bulk_schedule_unrunnable_after_adding_worker
        stimulus_queue_slots_maybe_opened _task_to_msg _track_retire_worker""",
    "scheduler.extensions['amm']": "_find_dropper _find_recipient",
    "scheduler.extensions['stealing']": "in_flight in_flight_tasks move_task_request",
    "scheduler.http_application": "applications",
    "cluster": "_adaptive _update_worker_status _correct_state_internal _close",
    "frame.expr": "_meta",
    "module('dask').delayed(abs)": "_pure _nout",
    "module('distributed.scheduler')": "deserialize",
    "module('distributed.utils')": "_forkserver_preload_set",
    "module('distributed.worker')": "DEFAULT_METRICS DEFAULT_STARTUP_INFORMATION",
    "module('distributed.dashboard.core')": "BokehApplication",
    "module('distributed.dashboard.scheduler')": "template_variables",
    "module('distributed.dashboard.components.scheduler')": "env BOKEH_THEME",
}

#: Dask's requests and messages that the package sends itself, or replaces.
MESSAGES = {
    "scheduler.handlers": """events ncores ncores_running retire_workers run_function
        has_what who_has identity unregister
        register_worker_plugin unregister_worker_plugin
        unregister_nanny_plugin log_event set_metadata""",
    "scheduler.stream_handlers": "add-keys release-worker-data reschedule",
    "worker.stream_handlers": "close worker-status-change",
    "nanny.handlers": "run",
}


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def texts(node):
    found = (n.value for n in ast.walk(node) if isinstance(n, ast.Constant))
    return [value for value in found if isinstance(value, str)]


def names_given_to(function):
    """The names in the package's calls of a function, also those that a loop gives."""
    for node in (node for path in PACKAGE.rglob("*.py") for node in nodes(path)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(function):
            names = node.args[2:] if function == "check_overrides" else node.args[1:2]
            yield from (name.value for name in names if isinstance(name, ast.Constant))
        elif isinstance(node, ast.For) and re.search(
            rf"\b{function}\([\w.]+, name\b", ast.unparse(node)
        ):
            rows = getattr(node.iter, "elts", [])
            is_table = isinstance(node.target, ast.Tuple)
            yield from (
                t for row in rows for t in texts(row)[: 1 if is_table else None]
            )


def test_the_table_lists_just_the_names_in_use():
    in_use = {*names_given_to("private"), *names_given_to("check_overrides")}
    assert in_use == set(" ".join(NAMES.values()).split())


def test_the_manual_lists_just_the_patches():
    page = (ROOT / "docs/internals/dask-internals.md").read_text()
    table = page.partition("## Replaced methods")[2].partition("##")[0]
    first_column = re.findall(r"^\|(.*?)\|", table, re.MULTILINE)
    listed = re.findall(r"`(\w+)`", " ".join(first_column))
    assert sorted(listed) == sorted(names_given_to("patched"))


def test_no_private_name_of_dask_is_read_without_a_guard():
    servers = (
        r"worker|nanny|scheduler|dask_worker|dask_scheduler|cluster|client|stealing"
    )
    unguarded = {
        f"{path.name}: {ast.unparse(node)}"
        for path in PACKAGE.rglob("*.py")
        for node in nodes(path)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Load)
        and re.fullmatch(rf"(.*[._])?({servers})\._[a-z]\w*", ast.unparse(node))
    }
    assert unguarded == set()


def test_every_name_is_there():
    import dask.dataframe as dd

    async def look_up():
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
            }
            for owner, names in (NAMES | MESSAGES).items():
                for name in names.split():
                    private(eval(owner, dict(owners)), name)

    asyncio.run(look_up())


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
        add_starting_plugin(Worker.__new__(Worker), object())
