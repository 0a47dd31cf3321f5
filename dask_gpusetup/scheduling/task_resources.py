"""Write resources into tasks, where they outlast fusion and query planning.

What goes into a graph is defined inside a function. Dask then pickles it as it does a
user's lambda, and the scheduler and workers can do without this package.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from dask.base import (
    collections_to_expr,
    get_annotations,
    get_name_from_key,
    is_dask_collection,
    replace_name_in_key,
    tokenize,
)
from dask.core import flatten
from dask.delayed import Delayed, DelayedAttr, DelayedLeaf, delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.utils import funcname, key_split

from dask_gpusetup.compat import private, private_imports
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.scheduling.plugin.function_resources import add_resources

with private_imports():
    from dask._task_spec import Alias, GraphNode, Task, convert_legacy_graph
    from distributed.shuffle._core import P2PBarrierTask


def with_resources(work: Any, resources: dict[str, float]) -> Any:
    """Return a copy of a function or collection, whose tasks ask for resources."""
    if isinstance(work, DelayedAttr):
        raise ConfigError(
            "A method of a Delayed cannot be restricted, since calling it makes a new "
            "task. Restrict the call, like restrict(model.predict(x))."
        )
    if isinstance(work, DelayedLeaf) and callable(work.__wrapped__):
        function = _restricted_function(work.__wrapped__, resources)
        pure, nout = private(work, "_pure"), private(work, "_nout")
        return delayed(function, pure=pure, nout=nout)
    if is_dask_collection(work):
        return _restricted_collection(work, resources)
    return _restricted_function(work, resources)


def _restricted_function(
    function: Callable[..., Any], resources: dict[str, float]
) -> Callable[..., Any]:
    check = _check(funcname(function), resources)

    def call(*args: Any, **kwargs: Any) -> Any:
        check()
        return function(*args, **kwargs)

    # No check: a coroutine runs on the worker's loop, which has no current task.
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    wrapper = call_async if inspect.iscoroutinefunction(function) else call
    functools.update_wrapper(wrapper, function, updated=())
    wrapper.__name__ = funcname(function)
    add_resources(wrapper, resources)
    return wrapper


def _check(what: str, resources: dict[str, float]) -> Callable[[], None]:
    def check() -> None:
        from distributed import get_worker

        try:
            worker = get_worker()
            task = worker.state.tasks[worker.get_current_task()]
        except (ValueError, KeyError):
            return  # Not in a task: a plain call, or Dask trying out the result's type.
        held = task.resource_restrictions or {}
        if any(held.get(name, -1) < amount for name, amount in resources.items()):
            raise RuntimeError(
                f"{what} is restricted to {resources}, but the scheduler did not see "
                f"that in task {task.key!r}. Restrict the outermost function or the "
                "collection, after the client has connected. The scheduler plugin must "
                "not be turned off (gpusetup.scheduler-plugin) or unregistered."
            )

    add_resources(check, resources)
    return check


@functools.cache
def _unfused_task() -> tuple[type[Task], Callable[..., Any]]:
    class UnfusedTask(Task):
        """Never fused, which would join one stage's resources to the next one's."""

        __slots__ = ()

        @property
        def block_fusion(self) -> bool:
            return True

    def restricted(checked: None, value: Any) -> Any:
        return value

    return UnfusedTask, restricted


def _restricted_collection(collection: Any, resources: dict[str, float]) -> Any:
    """Return an optimised copy of a collection, whose tasks ask for resources.

    Its keys are new, or the scheduler could reuse unrestricted tasks of the same keys.
    """
    is_frame = not isinstance(collection, Delayed) and hasattr(collection, "expr")
    is_bag = type(collection).__module__.startswith("dask.bag")
    if is_bag or (is_frame and not hasattr(collection.expr, "divisions")):
        raise ConfigError(
            f"This {type(collection).__name__} cannot be restricted, since Dask "
            "rewrites its tasks. Restrict the function that you map over it."
        )
    expr = collections_to_expr(collection).optimize()
    graph = convert_legacy_graph(dict(expr.__dask_graph__()))
    annotations = expr.__dask_annotations__()
    outputs = list(flatten(expr.__dask_keys__()))
    suffix = tokenize(sorted(resources.items()))[:8]

    def renamed(key: Any) -> Any:
        name = get_name_from_key(key)
        return replace_name_in_key(key, {name: f"{name}-{suffix}"})

    own = _unrestricted(graph, outputs, annotations.get("resources", {}))
    if all(isinstance(graph[key], Alias) for key in own) or not own.issuperset(outputs):
        raise ConfigError(
            f"This {type(collection).__name__} has been submitted or restricted "
            "already, so there is nothing to restrict. Do that first, and once."
        )
    # The scheduler finds a shuffle's barrier by its key and its class.
    barriers = {key for key in own if isinstance(graph[key], P2PBarrierTask)}
    new_keys = {key: renamed(key) for key in own - barriers}
    unfused, passing_on = _unfused_task()
    check = Task(None, _check(f"A part of {key_split(outputs[0])}", resources))
    layer = {key: node for key, node in graph.items() if key not in own}
    for key in own:
        node = graph[key].substitute(new_keys)
        if key in barriers:
            layer[key] = node
        else:
            layer[new_keys[key]] = unfused(
                new_keys[key],
                passing_on,
                check,
                node,
                _data_producer=node.data_producer,
            )

    if is_frame:
        from dask.dataframe import from_graph

        keys = [new_keys[key] for key in outputs]
        meta = private(expr, "_meta")
        return from_graph(layer, meta, expr.divisions, keys, key_split(keys[0]))
    names = {get_name_from_key(k): get_name_from_key(renamed(k)) for k in outputs}
    kept = {
        kind: {new_keys.get(key, key): value for key, value in by_key.items()}.get
        for kind, by_key in annotations.items()
    }
    name = next(iter(names.values()))
    whole = HighLevelGraph({name: MaterializedLayer(layer, kept)}, {name: set()})
    rebuild, arguments = collection.__dask_postpersist__()
    return rebuild(whole if len(names) == 1 else layer, *arguments, rename=names)


def _unrestricted(
    graph: Mapping[Any, GraphNode], outputs: list[Any], annotated: Mapping[Any, Any]
) -> set[Any]:
    """Return the keys that lead to ``outputs``, back to data or to a restriction.

    Resources from `dask.annotate` count as a restriction, unless they equal those of
    the outputs or of the ``annotate`` block that the caller is in.
    """
    own = [get_annotations().get("resources"), annotated.get(outputs[0])]
    unfused, _ = _unfused_task()
    found, stack = set(), list(outputs)
    while stack:
        key = stack.pop()
        node = graph.get(key)
        if key in found or node is None or node.dependencies == {key}:
            continue
        is_placed = annotated.get(key) and annotated[key] not in own
        if not (isinstance(node, unfused) or is_placed):
            found.add(key)
            stack += node.dependencies
    return found
