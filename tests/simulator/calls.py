"""Short forms of driver calls, for functions that run on the simulator."""

import ctypes
import importlib.util
import os
import pickle
import runpy
import traceback
import uuid

from cuda.bindings import driver as cu

MiB = 2**20
_HOST_FUNCTIONS = []  # the driver holds no reference to them


def why_absent(module):
    """Why a GPU library cannot be used, found without importing it."""
    if (spec := importlib.util.find_spec(module)) is None:
        return f"{module} is not installed"
    if module == "torch":
        build = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
        return None if build["cuda"] else "this build of torch has no CUDA support"
    return None


def require(*modules):
    """Go on only if these are installed. They are not imported: that may start CUDA."""
    from tests.harness import missing  # too slow to import in every child

    for module in modules:
        if reason := why_absent(module):
            missing(reason)


def ok(answer):
    """Return the values of a call that must succeed."""
    status, *values = answer
    assert status == cu.CUresult.CUDA_SUCCESS, status
    return values[0] if len(values) == 1 else values


def error(answer):
    return answer[0].name.removeprefix("CUDA_ERROR_")


def use_gpu(ordinal=0):
    ok(cu.cuInit(0))
    context = ok(cu.cuDevicePrimaryCtxRetain(ordinal))
    ok(cu.cuCtxSetCurrent(context))
    return context


def device_uuid(ordinal):
    # CUDA 12's plain function names the card that a MIG instance is on.
    read_uuid = getattr(cu, "cuDeviceGetUuid_v2", cu.cuDeviceGetUuid)
    return str(uuid.UUID(bytes=ok(read_uuid(ordinal)).bytes))


def enumerate_with(variables):
    """Start CUDA with these variables. Returns the UUIDs, or the error."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.pop("CUDA_DEVICE_ORDER", None)
    os.environ.update({name: v for name, v in variables.items() if v is not None})
    if (outcome := error(cu.cuInit(0))) != "CUDA_SUCCESS":
        return outcome
    return list(map(device_uuid, range(ok(cu.cuDeviceGetCount()))))


def pointer_attribute(name, pointer):
    key = getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    return cu.cuPointerGetAttribute(key, pointer)


def allocate(size):
    return int(ok(cu.cuMemAlloc(size)))


def read(pointer, size):
    data = bytearray(size)
    ok(cu.cuMemcpyDtoH(data, pointer, size))
    return bytes(data)


def pinned(size):
    return int(ok(cu.cuMemHostAlloc(size, 0)))


def side_stream():
    """A stream that is not ordered with the legacy default stream."""
    return ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def read_on(stream, pointer, size):
    data = bytearray(size)
    ok(cu.cuMemcpyDtoHAsync(data, pointer, size, stream))
    ok(cu.cuStreamSynchronize(stream))
    return bytes(data)


def host_function(stream, function):
    """Queue a call of ``function()``."""

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def call(_):
        function()

    _HOST_FUNCTIONS.append(call)
    address = ctypes.cast(call, ctypes.c_void_p).value
    ok(cu.cuLaunchHostFunc(stream, cu.CUhostFn(address), 0))


def in_fork(function, *args):
    """Call in a forked child, which is much quicker than a fresh process."""
    receiving, sending = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(sending, pickle.dumps(function(*args)))
        except BaseException as failure:
            failure.add_note(traceback.format_exc())
            os.write(sending, pickle.dumps(failure))
        finally:
            os._exit(0)
    os.close(sending)
    with open(receiving, "rb") as stream:
        data = stream.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    result = pickle.loads(data) if data else status
    if isinstance(result, BaseException):
        raise result
    return result
