"""Turn any stock Dask worker into a well-set-up GPU worker.

Importing this package changes nothing and touches no GPU library. Every ``dask``
command imports it, so the names in ``__init__.pyi`` are loaded on first use.
"""

import ast
import functools
from importlib import import_module
from pkgutil import get_data


@functools.cache
def _modules():
    stub = ast.parse(get_data(__name__, "__init__.pyi"))
    imports = [line for line in stub.body if isinstance(line, ast.ImportFrom)]
    return {alias.name: line.module for line in imports for alias in line.names}


def __getattr__(name):
    if name == "dask_setup":
        try:
            return import_module("dask_gpusetup.routes.preload").dask_setup
        except Exception as error:
            # Dask would log the error or swallow it, and run the worker with no set-up.
            from dask_gpusetup.routes.fail_closed import broken_preload

            return broken_preload(error)
    if name == "__version__":
        return import_module("dask_gpusetup.version").__version__
    if name == "__all__":
        return __dir__()
    if name not in _modules():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_modules()[name]), name)


def __dir__():
    return sorted(_modules())
