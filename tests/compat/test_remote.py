import pickle
import subprocess
import sys

from dask_gpusetup.compat.remote import FunctionSource
from dask_gpusetup.values import choice

WITHOUT_THE_PACKAGE = """
import pickle, sys
sys.modules["dask_gpusetup"] = None
pickled = sys.stdin.buffer.read()
choice = pickle.loads(pickled)
assert pickle.loads(pickled) is choice
try:
    choice("pool")("pol")
except ValueError as error:
    print(error)
"""


def test_a_function_travels_with_the_modules_that_it_imports():
    output = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_THE_PACKAGE],
        input=pickle.dumps(FunctionSource(choice)),
    )
    assert output.decode().strip() == "is unknown. Did you mean 'pool'?"
