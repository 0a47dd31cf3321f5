"""What the package takes for granted about the driver and NVML.

Each function runs in a process in which CUDA has not started, and must pass on the
simulator and on hardware alike. One that cannot be tried here raises `NotHere`.
"""

import ctypes
import faulthandler
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pynvml as nv

from dask_gpusetup import list_devices, visible_devices
from dask_gpusetup.hardware.cuda import driver, nvml
from dask_gpusetup.hardware.device import bare_uuid
from tests.simulator.calls import (
    MiB,
    allocate,
    cu,
    device_uuid,
    error,
    in_fork,
    ok,
    pointer_attribute,
    read,
    use_gpu,
)

FACTS = {}


class NotHere(Exception):
    pass


def fact(function):
    FACTS[function.__name__] = function
    return function


def try_all(facts):
    """Return each fact's exception, or the status of its crash, or ``None``."""
    cu.cuDriverGetVersion()  # loads the bindings once, and starts nothing
    outcomes = {}
    for name, function in facts.items():
        try:
            outcomes[name] = in_fork(function)
        except Exception as failure:
            outcomes[name] = failure
    return outcomes


def device_attribute(name):
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return ok(cu.cuDeviceGetAttribute(key, 0))


def free_memory():
    return ok(cu.cuMemGetInfo())[0]


def own_handle():
    nv.nvmlInit()
    return nv.nvmlDeviceGetHandleByUUID(visible_devices()[0].uuid)


@fact
def enumerating_does_not_start_cuda():
    assert list_devices()
    assert visible_devices()
    assert driver.started_on() is None
    assert error(cu.cuDeviceGetCount()) == "NOT_INITIALIZED"


@fact
def the_list_is_read_when_cuda_starts_and_never_again():
    uuid = os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices()[-1].uuid
    ok(cu.cuInit(0))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    ok(cu.cuInit(0))
    assert driver.started_on() == [bare_uuid(uuid)]


@fact
def asking_the_runtime_for_its_device_starts_cuda_without_a_context():
    from cuda.bindings import runtime

    runtime.cudaGetDevice()  # as Dask's RMM metric does
    assert driver.started_on()
    assert driver.is_unused()
    use_gpu()
    assert not driver.is_unused()


@fact
def nvml_and_the_driver_describe_the_same_devices_in_the_same_order():
    devices = visible_devices()
    if any(device.is_mig for device in devices):
        devices = [next(device for device in devices if device.is_mig)]
        os.environ["CUDA_VISIBLE_DEVICES"] = devices[0].uuid
    ok(cu.cuInit(0))
    assert ok(cu.cuDeviceGetCount()) == len(devices)
    for ordinal, device in enumerate(devices):
        assert device_uuid(ordinal) == bare_uuid(device.uuid)
        name = ok(cu.cuDeviceGetName(256, ordinal)).partition(b"\0")[0].decode()
        assert name in device.name, (name, device.name)
        # NVML counts what the driver keeps for itself.
        share = ok(cu.cuDeviceTotalMem(ordinal)) / device.total_memory
        assert 0.9 <= share <= 1, share


@fact
def nvml_ignores_the_list_and_wants_whole_uuids():
    devices = list_devices()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert list_devices() == devices
    nv.nvmlInit()
    assert nvml.optional(nv.nvmlDeviceGetHandleByUUID, devices[0].uuid)
    assert not nvml.optional(nv.nvmlDeviceGetHandleByUUID, devices[0].uuid[:12])


@fact
def nvml_stays_up_for_those_who_started_it_first():
    handle = own_handle()
    list_devices()
    assert nv.nvmlDeviceGetUUID(handle)


@fact
def affinity_names_this_hosts_cpus():
    if not (cpus := visible_devices()[0].cpus):
        raise NotHere("NVML reports no CPU affinity here")
    assert max(cpus) < os.sysconf("SC_NPROCESSORS_CONF"), cpus


@fact
def nvml_sees_what_the_driver_allocates():
    handle = own_handle()
    use_gpu()
    if not (before := nvml.optional(nv.nvmlDeviceGetMemoryInfo, handle)):
        raise NotHere("NVML reports no memory here")
    allocate(128 * MiB)
    taken = nv.nvmlDeviceGetMemoryInfo(handle).used - before.used
    assert 128 * MiB <= taken < 160 * MiB, taken


@fact
def a_context_is_current_in_one_thread_only():
    context = use_gpu()
    with ThreadPoolExecutor(1) as other:
        assert error(other.submit(cu.cuMemAlloc, 8).result()) == "INVALID_CONTEXT"
        ok(other.submit(cu.cuCtxPushCurrent, context).result())
        ok(other.submit(cu.cuMemAlloc, 8).result())
    assert int(driver.primary_context()) == int(context)


@fact
def cuda_cannot_start_again_after_a_fork():
    use_gpu()
    assert in_fork(lambda: error(cu.cuInit(0))) == "NOT_INITIALIZED"
    assert in_fork(driver.started_on) is None
    allocate(8)


@fact
def running_out_of_memory_does_no_lasting_harm():
    use_gpu()
    if device_attribute("INTEGRATED"):
        raise NotHere("free memory is the host's here")
    before, total = ok(cu.cuMemGetInfo())
    assert error(cu.cuMemAlloc(16 * total)) == "OUT_OF_MEMORY"
    pointer = allocate(128 * MiB)
    assert pointer % 256 == 0
    assert 128 * MiB <= before - free_memory() < 160 * MiB
    ok(cu.cuMemFree(pointer))
    assert before - free_memory() < 32 * MiB


@fact
def copies_on_a_stream_keep_their_order():
    use_gpu()
    data, stream = os.urandom(MiB), ok(cu.cuStreamCreate(1))
    one, other, pinned = allocate(MiB), allocate(MiB), ok(cu.cuMemHostAlloc(MiB, 1))
    ctypes.memmove(pinned, data, MiB)
    ok(cu.cuMemcpyHtoDAsync(one, pinned, MiB, stream))
    ok(cu.cuMemcpyDtoDAsync(other, one, MiB, stream))
    ok(cu.cuMemsetD8Async(other, ord("x"), 3, stream))
    ok(cu.cuCtxSynchronize())
    assert read(other, MiB) == b"xxx" + data[3:]


@fact
def a_pointer_tells_what_it_points_into():
    use_gpu()
    pointer, managed = allocate(4 * MiB), int(ok(cu.cuMemAllocManaged(MiB, 1)))
    start, size = ok(cu.cuMemGetAddressRange(pointer + 5))
    assert (int(start), size) == (pointer, 4 * MiB)
    assert ok(pointer_attribute("DEVICE_ORDINAL", pointer + 5)) == 0
    assert ok(pointer_attribute("MEMORY_TYPE", pointer)) == 2
    assert ok(pointer_attribute("MEMORY_TYPE", ok(cu.cuMemHostAlloc(MiB, 0)))) == 1
    assert not ok(pointer_attribute("IS_MANAGED", pointer))
    assert ok(pointer_attribute("IS_MANAGED", managed))


@fact
def the_host_can_read_managed_memory_but_not_device_memory():
    def first_byte(make):
        use_gpu()
        ok(cu.cuMemsetD8(pointer := make(), ord("x"), 1))
        ok(cu.cuCtxSynchronize())
        return ctypes.string_at(int(pointer), 1)

    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    assert in_fork(first_byte, lambda: ok(cu.cuMemAllocManaged(MiB, 1))) == b"x"
    assert in_fork(first_byte, lambda: allocate(MiB)) == -signal.SIGSEGV


@fact
def a_killed_process_gives_its_memory_back():
    def used():
        return nv.nvmlDeviceGetMemoryInfo(handle).used

    def hold_and_die():
        use_gpu()
        allocate(256 * MiB)
        signal.raise_signal(signal.SIGKILL)

    handle = own_handle()
    if (before := nvml.optional(used)) is None:
        raise NotHere("NVML reports no memory here")
    assert in_fork(hold_and_die) == -signal.SIGKILL
    # As long as RMMPool waits for a predecessor's memory.
    deadline = time.monotonic() + 5
    while used() >= before + 256 * MiB:
        assert time.monotonic() < deadline
        time.sleep(0.02)
