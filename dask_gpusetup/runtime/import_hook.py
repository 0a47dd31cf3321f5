"""Act when a module is imported, without importing it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def on_import(module: str, callback: Callable[[], object]) -> Iterator[None]:
    """Within a ``with`` block, call ``callback`` as soon as ``module`` is imported.

    A piece can thus configure a library without importing it.

    Parameters
    ----------
    module
        The module's full name.
    callback
        A function without arguments. If the module is imported already, it is called
        as the block begins. Otherwise the thread that imports the module calls it, and
        an error in it fails that import.

    Examples
    --------
    >>> from dask_gpusetup import on_import
    >>> with on_import("tabnanny", lambda: print("imported")):
    ...     import tabnanny
    imported
    """
    if sys.modules.get(module) is not None:  # None is there to block the import.
        callback()
        yield
    else:
        with ImportWatch([module], callback):
            yield


class ImportWatch(MetaPathFinder):
    """Within a ``with`` block, call back after any of ``modules`` is imported.

    If one of them imports another, the call is made once, after the outer import.
    """

    def __init__(
        self, modules: Collection[str], callback: Callable[[], object]
    ) -> None:
        self._modules = modules
        self._callback = callback
        self._thread = threading.local()

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *exc_info: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        finders = list(sys.meta_path)
        later = finders[finders.index(self) + 1 :] if self in finders else []
        for finder in later:
            # Python 3.11 still takes finders that have only `find_module`.
            if not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _WatchedLoader(spec.loader, self._execute)
                return spec
        return None

    def _execute(self, loader: Loader, module: ModuleType) -> None:
        # A lazy importer may have found the module during the block, and run it after.
        if getattr(self._thread, "busy", False) or self not in sys.meta_path:
            loader.exec_module(module)
            return
        self._thread.busy = True
        try:
            loader.exec_module(module)
            self._callback()
        finally:
            self._thread.busy = False


class _WatchedLoader(Loader):
    def __init__(
        self, loader: Loader, execute: Callable[[Loader, ModuleType], None]
    ) -> None:
        self._loader = loader
        self._execute = execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(self._loader, module)
