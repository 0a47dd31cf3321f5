"""The tests' own ``sitecustomize``, which must hide no garbage from them."""

import subprocess
import sys

_SCRIPT = """
import gc, pickle, weakref

class Cycle:
    pass

cycle = Cycle()
cycle.itself = cycle
alive = weakref.ref(cycle)
import asyncio
assert gc.get_freeze_count()
del cycle
gc.collect()
assert alive() is None
assert b"sitecustomize" not in pickle.dumps(gc.collect)
"""


def test_imports_are_frozen_and_a_full_collection_still_finds_every_cycle():
    subprocess.run([sys.executable, "-c", _SCRIPT], check=True)
