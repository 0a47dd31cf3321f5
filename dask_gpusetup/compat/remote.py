"""Run this package's functions in another Dask process, which need not have it.

A function travels as the source text of its module, and of the modules of this
package which that one imports. By name, it would need the same release of this package
at the other end. As bytecode, it could crash another version of Python.

A module that travels keeps to three rules. It imports from this package only at its
top, as ``from dask_gpusetup.some.module import name``. It needs no other library that
Dask does not. And it defines no dataclass, since it is not in `sys.modules` until it
has run.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import pickle
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from distributed.core import clean_exception

_OWN_IMPORT = re.compile(r"^from (dask_gpusetup[\w.]*) import", re.MULTILINE)
#: An expression for the module called ``name``. It runs ``text`` once in a process.
_LOAD = (
    "(lambda known: known.get(name) or"
    " (lambda new: exec(__import__('zlib').decompress(text), vars(new))"
    " or known.setdefault(name, new))"
    "(__import__('types').ModuleType(name)))(__import__('sys').modules)"
)


class ModuleSource(NamedTuple):
    """Unpickles as a module. ``name`` has a hash of the text, so versions coexist."""

    name: str
    text: bytes  # compressed, since every device value carries some
    imports: tuple[ModuleSource, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling `imports` loads them, which happens before `eval` is called.
        return eval, (_LOAD, self._asdict())

    def load(self) -> Any:
        """Return the module as a receiver would get it."""
        for module in self.imports:
            module.load()
        return eval(_LOAD, self._asdict())


@functools.cache
def module_source(module: str) -> ModuleSource:
    """Return the source of the imported module with this name."""
    text = inspect.getsource(sys.modules[module])
    imports = {name: module_source(name) for name in _OWN_IMPORT.findall(text)}
    text = _OWN_IMPORT.sub(lambda found: f"from {imports[found[1]].name} import", text)
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    name = f"_gpusetup_{module.rpartition('.')[2]}_{digest}"
    return ModuleSource(name, zlib.compress(text.encode()), tuple(imports.values()))


class FunctionSource:
    """Unpickles as ``function``, which is defined at the top of its module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        module = module_source(self._function.__module__)
        return getattr, (module, self._function.__name__)


async def run_remotely(
    handler: Callable[..., Any], function: Callable[..., Any], *args: Any
) -> Any:
    """Return ``function(*args)`` as called in another process, or raise its error.

    ``handler`` is ``run_function`` of a connection to a scheduler, or ``run`` of one to
    a worker or a nanny. As with ``Client.run``, the function may ask for
    ``dask_scheduler`` or ``dask_worker``.
    """
    response = await handler(
        function=pickle.dumps(FunctionSource(function)), args=pickle.dumps(args)
    )
    if response is None:
        raise OSError("the server does not know this request")
    if response["status"] != "OK":
        _, error, _ = clean_exception(**response)
        assert error is not None
        raise error
    return response["result"]
