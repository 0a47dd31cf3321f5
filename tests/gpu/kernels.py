"""`queue_kernel` for tests that run on the simulator and on hardware alike."""

import ctypes
import functools
import os
import threading

from dask_gpusetup import testing
from dask_gpusetup.testing._machine import MACHINE_VARIABLE
from tests.simulator.calls import MiB, cu, ok, use_gpu

ILLEGAL_ADDRESS = 700

# The driver compiles this for whatever GPU there is, so no toolkit is needed.
PTX = b"""
.version 7.0
.target sm_70
.address_size 64

.visible .entry wait_then_copy(
    .param .u64 nanoseconds, .param .u64 target, .param .u64 source, .param .u64 size)
{
    .reg .pred %more;
    .reg .u16 %byte;
    .reg .u32 %block, %blocks, %lane, %lanes;
    .reg .u64 %now, %end, %to, %from, %count, %i, %stride, %at;

    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
WAIT:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %more, %now, %end;
    @%more bra WAIT;

    ld.param.u64 %to, [target];
    ld.param.u64 %from, [source];
    ld.param.u64 %count, [size];
    mov.u32 %block, %ctaid.x;
    mov.u32 %blocks, %nctaid.x;
    mov.u32 %lane, %tid.x;
    mov.u32 %lanes, %ntid.x;
    cvt.u64.u32 %i, %lane;
    mad.wide.u32 %i, %block, %lanes, %i;
    mul.wide.u32 %stride, %blocks, %lanes;
COPY:
    setp.lt.u64 %more, %i, %count;
    @!%more ret;
    add.u64 %at, %from, %i;
    ld.global.u8 %byte, [%at];
    add.u64 %at, %to, %i;
    st.global.u8 [%at], %byte;
    add.u64 %i, %i, %stride;
    bra COPY;
}
"""

_lock = threading.Lock()


def queue_kernel(seconds=0, writes=None, *, stream=0, error=None):
    """As `dask_gpusetup.testing.queue_kernel`, but with a real kernel on a real GPU.

    There the only `error` is `ILLEGAL_ADDRESS`. Also, the first call in a context loads
    the kernel, which may wait for the GPU: make it before a capture or a long kernel.
    """
    if MACHINE_VARIABLE in os.environ:
        testing.queue_kernel(seconds, writes, stream=stream, error=error)
        return
    assert error in (None, ILLEGAL_ADDRESS), error
    ok(cu.cuInit(0))
    context = ok(cu.cuCtxGetCurrent())
    with _lock:
        kernel = _kernel(int(ok(cu.cuCtxGetId(context if int(context) else use_gpu()))))
        kernel.launch(stream, seconds, 0, b"x" if error else b"")
        for address, data in (writes or {}).items():
            kernel.launch(stream, 0, int(address), memoryview(data).tobytes())


@functools.cache
def _kernel(context_id):
    return _Kernel()


class _Kernel:
    def __init__(self):
        module = ok(cu.cuModuleLoadData(PTX + b"\0"))
        self._function = ok(cu.cuModuleGetFunction(module, b"wait_then_copy"))
        self._pin(4 * MiB)

    def launch(self, stream, seconds, address, data):
        if len(data) > self._room:
            self._pin(2 * len(data))
        source = self._next
        ctypes.memmove(source, data, len(data))
        self._next += len(data)
        self._room -= len(data)
        values = (int(seconds * 1e9), address, source, len(data))
        arguments = (values, (ctypes.c_uint64,) * len(values))
        # One that only waits leaves the rest of the GPU to other streams.
        grid, block = ((64, 1, 1), (256, 1, 1)) if address else ((1, 1, 1), (1, 1, 1))
        queue = cu.CUstream(int(stream))
        ok(cu.cuLaunchKernel(self._function, *grid, *block, 0, queue, arguments, 0))

    def _pin(self, size):
        # The kernel reads its bytes from here. Freeing would wait for the GPU.
        self._next = int(ok(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        self._room = size
