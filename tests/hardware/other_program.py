"""A program outside Dask that holds memory on a simulated GPU."""

import os
import subprocess
import sys
from contextlib import contextmanager

_SOURCE = """
import ctypes, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
pointer, size = ctypes.c_uint64(), ctypes.c_size_t(int(sys.argv[1]))
print(
    cuda.cuInit(0)
    or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    or cuda.cuCtxSetCurrent(context)
    or cuda.cuMemAlloc_v2(ctypes.byref(pointer), size),
    flush=True,
)
sys.stdin.read()
"""


@contextmanager
def other_program(gpu, nbytes):
    """Yield its PID. ``gpu`` is an index in PCI order."""
    env = {"CUDA_VISIBLE_DEVICES": str(gpu), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    command = [sys.executable, "-S", "-c", _SOURCE, str(nbytes)]
    with subprocess.Popen(
        command, env=os.environ | env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as program:
        try:
            assert program.stdout.readline() == b"0\n"
            yield program.pid
        finally:
            program.kill()
