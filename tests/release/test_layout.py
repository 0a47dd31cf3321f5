"""Who imports whom. Imports inside functions, and for types only, count too."""

import ast
import graphlib
import re
from pathlib import Path

import dask_gpusetup
from tests.conftest import ROOT

PACKAGE = Path(dask_gpusetup.__file__).parent
#: In the order of the manual's table of folders. The package itself is "".
LAYERS = re.findall(
    r"`(?:__init__|(\w+))(?:/|\.py)`",
    " ".join(
        row.split("|")[1]
        for row in (ROOT / "docs/internals/architecture.md").read_text().splitlines()
        if re.match(r"\| `\w+(/|\.py)`", row)
    ),
)
LEAVES = ("scheduling", "deploy", "diagnostics")
#: By name without the package's, which leaves "" for the package itself.
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
    .removesuffix("__init__")
    .rstrip("."): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [a.name for a in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            package, _, inside = name.partition(".")
            if package == "dask_gpusetup":
                found.add(inside if inside in MODULES else inside.rpartition(".")[0])
    return found


IMPORTS = {module: imports(module) for module in MODULES}


def layer(module):
    return module.partition(".")[0]


def test_each_layer_imports_only_those_before_it():
    backwards = [
        (module, imported)
        for module in MODULES
        for imported in IMPORTS[module]
        if LAYERS.index(layer(imported)) > LAYERS.index(layer(module))
    ]
    assert backwards == []


def test_there_is_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_hooks_lead_only_to_the_leaves():
    targets = re.findall(r'"([\w.]+):\w+"', MODULES["hooks"].read_text())
    assert targets
    assert [t for t in targets if t not in MODULES or layer(t) not in LEAVES] == []


def test_no_piece_imports_another():
    def piece(module):
        return module.split(".")[1] if module.startswith("pieces.") else None

    crossing = [
        (module, imported)
        for module in filter(piece, MODULES)
        for imported in IMPORTS[module]
        if piece(imported) not in (None, piece(module))
    ]
    assert crossing == []


def test_nothing_inspects_the_stack():
    # The doctor traces a user's script, to find the line that starts CUDA.
    pattern = re.compile(r"currentframe|_getframe|inspect\.stack|f_back")
    found = [m for m, path in MODULES.items() if pattern.search(path.read_text())]
    assert found == ["diagnostics.doctor.script_program"]
