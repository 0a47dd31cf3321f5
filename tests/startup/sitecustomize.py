"""Keep the garbage collector from slowing the imports of the tests' processes.

`tests/conftest.py` puts this folder on their path. Most of the suite's time is imports,
and without this a third of that goes to searching the same modules for cycles again
and again, and once more at exit.

What survives a collection during an import is frozen. A full collection, such as
``gc.collect()``, thaws it all first, and so finds what it would have found anyway.
"""

import _thread
import atexit
import gc
import sys

_OLDEST_GENERATION = 2


def _is_importing():
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


def _on_collection(phase, info, is_finalizing=sys.is_finalizing):
    # At exit, this module's names may be gone already.
    if is_finalizing():
        return
    if info["generation"] == _OLDEST_GENERATION:
        gc.unfreeze()
    elif phase == "stop" and _is_importing():
        gc.freeze()
        if _thread._count():
            # A running worker was frozen too. Let it be destroyed as it usually is.
            atexit.unregister(gc.unfreeze)
            atexit.register(gc.unfreeze)


gc.callbacks.append(_on_collection)
