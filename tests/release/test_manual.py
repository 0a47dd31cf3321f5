import runpy
import sys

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
    and ROOT / page not in pages_under_test()
}


def test_every_example_compiles():
    assert SCRIPTS
    for page, blocks in PAGES.items():
        for _, code in blocks:
            compile(code, page, "exec")


@pytest.mark.slow
@pytest.mark.parametrize("page", SCRIPTS)
def test_a_pages_examples_run(simulator, tmp_path, page):
    command = loopback_only([sys.executable, "-c", SCRIPTS[page]])
    script = Command(command, tmp_path / "log", cwd=tmp_path)
    try:
        assert script.process.wait() == 0, script.output
    finally:
        script.kill()


def test_the_settings_reference_is_up_to_date():
    page = runpy.run_path(ROOT / "docs/settings_reference.py")["page"]()
    assert (ROOT / "docs/settings-reference.md").read_text() == page, (
        "run python docs/settings_reference.py"
    )
