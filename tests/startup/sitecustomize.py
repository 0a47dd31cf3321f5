"""Keep the garbage collector from slowing the imports of the tests' processes.

`tests/conftest.py` puts this folder on their path. Most of the suite's time is imports,
and without this a third of that goes to searching the same modules for cycles again
and again, and once more at exit.

While a package is being imported, the objects that exist are frozen. ``gc.collect()``
thaws them first, and so finds what it would have found anyway. Nothing is added to
``gc.callbacks``, where a signal's exception would be lost.

The tests of freeing memory do without all this, as does pytest's own process.
"""

import _thread
import atexit
import functools
import gc
import os
import sys

_collect = gc.collect


@functools.wraps(_collect)
def _thaw_and_collect(generation=2):
    gc.unfreeze()
    return _collect(generation)


class _Freezer:
    """Finds no module, but is asked for each."""

    def find_spec(self, name, path, target=None):
        package = getattr(sys.modules.get(name.rpartition(".")[0]), "__spec__", None)
        if not (getattr(package, "_initializing", False) and gc.isenabled()):
            return
        if _thread._count():
            # A worker may be running. Keep none of its garbage, and let it be
            # destroyed at exit as it usually is.
            _collect(1)
            atexit.unregister(gc.unfreeze)
            atexit.register(gc.unfreeze)
        gc.freeze()


if os.environ.get("TESTS_FREEZE_IMPORTS"):
    gc.collect = _thaw_and_collect
    sys.meta_path.insert(0, _Freezer())
