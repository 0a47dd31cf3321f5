import re
import runpy
import sys
import tomllib

import pytest

from tests.conftest import ROOT
from tests.harness import Command
from tests.recipes.pages import BLOCK, pages_under_test
from tests.simulator.netns import loopback_only

PAGES = {
    page.relative_to(ROOT).as_posix(): BLOCK.findall(page.read_text())
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
SCRIPTS = {
    page: script
    for page, blocks in PAGES.items()
    if (script := "\n".join(code for excuse, code in blocks if not excuse))
    and page != "README.md"
    and ROOT / page not in pages_under_test()
}


def test_every_example_compiles():
    assert SCRIPTS
    for page, blocks in PAGES.items():
        for _, code in blocks:
            compile(code, page, "exec")


def run(command, directory):
    script = Command(loopback_only(command), directory / "log", cwd=directory)
    try:
        assert script.process.wait() == 0, script.output
    finally:
        script.kill()
    return script.output


@pytest.mark.slow
@pytest.mark.parametrize("page", SCRIPTS)
def test_a_pages_examples_run(simulator, tmp_path, page):
    run([sys.executable, "-c", SCRIPTS[page]], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/guide/workstation.md"])
def test_a_first_example_runs_when_saved_as_a_script(simulator, tmp_path, page):
    """Workers import a saved script, which they do not with ``python -c``."""
    (tmp_path / "job.py").write_text(PAGES[page][0][1])
    assert re.search(r"GPU \d \(GPU-", run([sys.executable, "job.py"], tmp_path))


@pytest.mark.slow
def test_the_examples_in_docstrings_run(simulator, tmp_path):
    files = [f for f in ROOT.glob("dask_gpusetup/**/*.py") if ">>> " in f.read_text()]
    command = [sys.executable, "-m", "pytest", "--doctest-modules", *files]
    assert " passed" in run([*command, "-p", "no:cacheprovider"], tmp_path)


def test_the_generated_pages_are_up_to_date():
    for path, page in runpy.run_path(ROOT / "docs/write_reference.py")["PAGES"].items():
        assert (ROOT / "docs" / path).read_text() == page(), (
            "run python docs/write_reference.py"
        )


def test_the_links_outside_the_manual_lead_somewhere():
    """Sphinx checks those inside it."""
    for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md"):
        for path in re.findall(r"\]\(([^)#]+)", (ROOT / name).read_text()):
            assert (ROOT / path).exists(), (name, path)


def test_the_packages_description_has_no_link():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "](" not in project["readme"]["text"]
