import ast
import json
import subprocess
import sys
from pathlib import Path

import dask_gpusetup
from dask_gpusetup.settings.sections import BUILT_IN
from tests.release.public_api import surface

PACKAGE = Path(dask_gpusetup.__file__).parent
LAYERS = [
    {"errors", "values", "hooks"},
    {"hardware"},
    {"model"},
    {"compat"},
    {"runtime"},
    {"spill"},
    {"transfer"},
    {"pieces"},
    {"settings"},
    {"routes"},
    {"launch"},
    {"scheduling"},
    {"deploy"},
    {"diagnostics"},
    {"testing"},
    {"cli", "__init__", "_setup"},
]


def test_the_public_surface_is_as_released():
    released = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    now = list(surface())
    assert [line for line in released if line not in now] == [], "this breaks users"
    assert [line for line in now if line not in released] == [], "see public_api.py"


def imports(path):
    """The modules of this package that a file imports, without the package's name."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [a.name for a in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            package, *inside = name.split(".")
            if package == "dask_gpusetup" and inside:
                yield inside


def test_each_layer_imports_only_those_before_it():
    rank = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    backwards = {
        (path.relative_to(PACKAGE).as_posix(), name)
        for path in PACKAGE.rglob("*.py")
        for name, *_ in imports(path)
        if rank[name] > rank[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    }
    assert backwards == set()


def test_no_piece_imports_another():
    modules = {piece.__module__.rpartition(".")[2] for piece in BUILT_IN.values()}
    for module in modules:
        imported = {name[1] for name in imports(PACKAGE / f"pieces/{module}.py")}
        assert not imported & modules, module


IMPORT = """
import json, os, sys
import dask, distributed
def state():
    return [dict(os.environ), repr(dask.config.config), "libcuda.so" in open("/proc/self/maps").read()]
before, modules = state(), set(sys.modules)
import dask_gpusetup
print(json.dumps([state() == before, sorted(set(sys.modules) - modules)]))
"""  # noqa: E501


def test_importing_the_package_changes_nothing(simulator):
    output = subprocess.check_output([sys.executable, "-c", IMPORT])
    assert json.loads(output) == [True, ["dask_gpusetup"]]
