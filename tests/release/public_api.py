"""List the public surface. After adding to it on purpose, run:

python -m tests.release.public_api > tests/release/public_api.txt
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil

import click

import dask_gpusetup
from dask_gpusetup import deploy
from dask_gpusetup.cli import gpusetup
from dask_gpusetup.diagnostics.report import Report
from dask_gpusetup.scheduling.groups.cluster_groups import WorkerGroups
from dask_gpusetup.scheduling.groups.group import GROUP_VARIABLE
from dask_gpusetup.scheduling.groups.running import RunningGroup
from dask_gpusetup.settings import layers, profiles, sections, travel
from dask_gpusetup.testing._machine import Copies

OPERATORS = ("__or__", "__iter__", "__len__", "__getitem__", "__enter__")


def _signature(function):
    signature = inspect.signature(function)
    bare = [
        parameter.replace(
            annotation=parameter.empty,
            default=... if callable(parameter.default) else parameter.default,
        )
        if parameter.default is not parameter.empty
        else parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
    ]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def _object(path, found):
    if not inspect.isclass(found):
        yield path + (_signature(found) if inspect.isfunction(found) else "")
        return
    if issubclass(found, enum.Enum):
        yield from (f"{path}.{m.name} = {m.value}" for m in found)
        return
    own_init = inspect.isfunction(found.__init__)
    yield path + (_signature(found) if own_init else "")
    fields = dataclasses.fields(found) if dataclasses.is_dataclass(found) else ()
    # `Piece` has its methods from base classes that are not public themselves.
    bases = found.__mro__[:3] if found is dask_gpusetup.Piece else [found]
    names = {name for base in bases for name in vars(base)}
    for name in sorted(names - {field.name for field in fields}):
        if not name.startswith("_") or name in OPERATORS:
            member = getattr(found, name)
            yield from _object(f"{path}.{name}", getattr(member, "__func__", member))


def _modules():
    yield dask_gpusetup
    for name in ("testing", "testing.fixtures"):
        yield importlib.import_module(f"dask_gpusetup.{name}")
    for module in pkgutil.iter_modules(deploy.__path__):
        if not module.name.startswith("_"):
            yield importlib.import_module(f"{deploy.__name__}.{module.name}")


def _flags(label, command):
    for parameter in command.params:
        yield f"{label} {'/'.join(parameter.opts + parameter.secondary_opts)}"


def surface():
    for module in _modules():
        for name in sorted(module.__all__):
            yield from _object(f"{module.__name__}.{name}", getattr(module, name))
    for returned in (Report, WorkerGroups, RunningGroup, Copies):
        name = f"returned {returned.__name__}"
        _, *members = _object(name, returned)
        yield from members
        yield from (f"{name}.{field}" for field in inspect.get_annotations(returned))
    yield from _flags("--preload dask_gpusetup", dask_gpusetup.dask_setup)
    context = click.Context(gpusetup)
    for name in gpusetup.list_commands(context):
        yield f"dask gpusetup {name}"
        yield from _flags(f"dask gpusetup {name}", gpusetup.get_command(context, name))
    for section, piece in sections.BUILT_IN.items():
        yield f"gpusetup.{section}"
        yield from (f"gpusetup.{section}.{key}" for key in sections.keys_of(piece))
    yield from (f"gpusetup.{key}" for key in layers._OTHER_KEYS)
    yield f"entry point group {sections._ENTRY_POINTS}"
    for name in (travel.SETTINGS_VARIABLE, travel.SLOT_VARIABLE, GROUP_VARIABLE):
        yield f"variable {name}"
    yield from (f"profile {name}" for name in profiles.built_in_names())


if __name__ == "__main__":
    print(*surface(), sep="\n")
