"""Run a page of the manual block by block, so that a test can look in between."""

import re
from pathlib import Path

#: Finds a Python block's reason not to run on the simulator, if any, and its code.
BLOCK = re.compile(r"(<!-- not run: .+? -->\s*)?^```python\n(.*?)^```$", re.M | re.S)
_HERE = Path(__file__).parent
_GUIDE = _HERE.parents[1] / "docs/guide"


def page_of(test_file):
    """``test_some_name.py`` runs ``some-name.md``."""
    name = Path(test_file).stem.removeprefix("test_").replace("_", "-")
    (page,) = _GUIDE.rglob(f"{name}.md")
    return page


def pages_under_test():
    return [page_of(test_file) for test_file in _HERE.glob("test_*.py")]


class Page:
    """A page as a user's script. The script's variables are this object's attributes.

    On the simulator, blocks that are marked "not run" are left out.
    """

    __slots__ = ("__dict__", "_blocks", "_path", "gpus", "simulated")

    def __init__(self, path, simulated, gpus):
        self._path, self._blocks = path, BLOCK.findall(path.read_text())
        self.simulated, self.gpus = simulated, gpus
        # Functions of a script are pickled by value, with their globals.
        self.__name__ = "__main__"

    def run_through(self, text):
        """Run the next blocks, up to and including the first that contains ``text``."""
        while not self._run_next(text):
            assert self._blocks, f"no further block of {self._path.name} has {text!r}"

    def run_rest(self):
        while self._blocks:
            self._run_next("")

    def _run_next(self, text):
        excuse, code = self._blocks.pop(0)
        if not (excuse and self.simulated):
            exec(compile(code, f"<{self._path.name}>", "exec"), vars(self))
        return text in code


def check_page(check, *arguments):
    """Call ``check(page)``, and then run the blocks that it has not come to."""
    page = Page(*arguments)
    try:
        check(page)
        page.run_rest()
    finally:
        for name in ("client", "cluster"):
            if name in vars(page):
                getattr(page, name).close()
