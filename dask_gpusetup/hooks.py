"""The points at which the optional features attach themselves to the core.

The core never imports ``scheduling``, ``deploy`` or ``diagnostics``. Like the entry
points of a distribution, this table names what each of them adds, and a function is
imported only when its hook is used.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

_IMPLEMENTATIONS = {
    # (runtime): a worker is about to get its first piece.
    "worker_set_up": ["diagnostics.on_worker:publish"],
    # (runtime): a worker's pieces have changed.
    "pieces_changed": ["diagnostics.on_worker:follow_pieces"],
    # Never called. A fork server loads it, so that its workers share the modules.
    "imported_by_gpu_workers": ["diagnostics.record.recorder:Recorder"],
    # (runtime): a worker has come to need the scheduler plugin, or no longer does.
    "scheduler_plugin_needed": ["scheduling.install:follow_worker"],
    # (scheduler): a scheduler has the preload.
    "scheduler_preloaded": [
        "scheduling.install:install_here",
        "diagnostics.dashboard:add_dashboard_page",
    ],
    # (scheduler): the scheduler of a local cluster is running, in this process.
    "local_scheduler_started": ["diagnostics.dashboard:add_dashboard_page"],
    # (groups): return the argument `groups=` as a list of WorkerGroup, or raise.
    "check_groups": ["scheduling.groups.group:checked_groups"],
    # (cluster, groups): return a coroutine that adds them to a running cluster.
    "add_groups": ["scheduling.groups.cluster_groups:add_groups"],
    # (cluster, group): return what starts a group's jobs under that cluster manager.
    "jobqueue_launcher": ["deploy._batch_groups:BatchLauncher"],
    "kubernetes_launcher": ["deploy._operator_groups:OperatorLauncher"],
}


def load_hook(name: str) -> list[Callable[..., Any]]:
    """Import the functions that implement a hook."""
    return [pkgutil.resolve_name(f"dask_gpusetup.{f}") for f in _IMPLEMENTATIONS[name]]


def call_hook(name: str, *args: Any) -> list[Any]:
    """Call each function that implements a hook, and return their results."""
    return [function(*args) for function in load_hook(name)]
