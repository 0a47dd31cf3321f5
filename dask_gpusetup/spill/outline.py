"""The containers of some values, recorded so that they can be built around new arrays.

Cycles and shared references are restored at any depth. The originals are not changed.
"""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Sequence
from graphlib import TopologicalSorter
from typing import Any

from distributed.sizeof import safe_sizeof

from dask_gpusetup.spill.containers import Container, Content, Function, for_class

_PICKLING_HOOKS = ["__reduce__", "__reduce_ex__", "__getstate__"]
_PICKLING_HOOKS += ["__getnewargs__", "__getnewargs_ex__"]
#: Pickle asks an object for its slots, also for those that are not set.
_PICKLING_HOOKS += ["__getattr__", "__getattribute__"]
#: Pickle also calls these on a subclass of a list or a dict.
_ITERATION = ["__iter__", "items"]
#: Modules whose pickling hooks pass a container's content on without inspecting it.
_HARMLESS_HOOKS = {None, "collections", "dataclasses"}
_HARMLESS_HOOKS |= {"torch.nn.modules.module", "torch.nn.modules.container"}


class _Ref:
    """Stands for the content of a hole, or for a container, by its number."""

    def __init__(self, number: int) -> None:
        self.number = number


class Outline:
    """Containers with a numbered hole for each object that is stored apart from them.

    An outline may be pickled to disk. A function's code and globals must not be, so
    they are appended to ``holes`` instead.
    """

    def __init__(
        self, values: Sequence[Any], holes: list[Any], containers: Sequence[Any]
    ) -> None:
        contents = [_container(type(item)).read(item) for item in containers]
        for number, item in enumerate(containers):
            if type(_container(type(item))) is Function:
                contents[number] = contents[number]._replace(form=_Ref(len(holes)))
                holes.append(_Scope(_container(type(item)).read(item).form))
        refs = {id(item): _Ref(n) for n, item in enumerate([*holes, *containers])}

        def refer(item: Any) -> Any:
            return refs.get(id(item), item)

        self._roots = list(map(refer, values))
        self._states = {
            refs[id(item)].number: (type(item), _mapped(refer, content))
            for item, content in zip(containers, contents, strict=True)
        }
        self._order = self._order_of_building()
        #: Whether pickling a container would show its content to the user's code.
        self.has_pickling_hooks = any(map(_has_hooks, set(map(type, containers))))

    def build(self, holes: Sequence[Any]) -> list[Any]:
        """Return the values in new containers, around the content of ``holes``."""
        built = dict(enumerate(holes))

        def resolve(item: Any) -> Any:
            return built[item.number] if type(item) is _Ref else item

        for number in self._order:
            cls, content = self._states[number]
            if not _container(cls).is_mutable:
                form = content.form and resolve(content.form).form
                content = _mapped(resolve, content._replace(fields={}, form=form))
            built[number] = _container(cls).new(content)
        for number, (cls, content) in self._states.items():
            _container(cls).fill(built[number], _mapped(resolve, content))
        return list(map(resolve, self._roots))

    def __sizeof__(self) -> int:
        return sum(safe_sizeof(tuple(state[1])) for state in self._states.values())

    def _order_of_building(self) -> list[int]:
        """Each immutable container comes after those in it."""
        sorter: TopologicalSorter[int] = TopologicalSorter()
        for number, (cls, content) in self._states.items():
            items = [] if _container(cls).is_mutable else content.keys + content.values
            sorter.add(number, *(item.number for item in items if type(item) is _Ref))
        return [number for number in sorter.static_order() if number in self._states]


class _Scope:
    """Wraps a function's code and globals, so that a search for arrays skips them."""

    def __init__(self, form: Any) -> None:
        self.form = form


def _container(cls: type) -> Container:
    found = for_class(cls)
    assert found is not None
    return found


def _mapped(function: Callable[[Any], Any], content: Content) -> Content:
    return Content(
        list(map(function, content.keys)),
        list(map(function, content.values)),
        {number: function(item) for number, item in content.fields.items()},
        content.form,
    )


def _has_hooks(cls: type) -> bool:
    names = _PICKLING_HOOKS + _ITERATION * issubclass(cls, list | dict)
    hooks = (vars(parent).get(name) for parent in cls.__mro__ for name in names)
    modules = {getattr(hook, "__module__", None) for hook in hooks}
    return not modules <= _HARMLESS_HOOKS or cls in copyreg.dispatch_table


#: The outline of one device value in no container.
BARE = Outline([None], [None], [])
