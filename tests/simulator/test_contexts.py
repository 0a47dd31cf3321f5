import ctypes
from concurrent.futures import ThreadPoolExecutor

from dask_gpusetup.testing import SimulatedGPU
from tests.simulator.calls import MiB, allocate, cu, error, in_fork, ok, use_gpu


def test_each_thread_has_its_own_stack(simulator):
    def check():
        first = use_gpu(1)
        with ThreadPoolExecutor(1) as other:
            assert int(ok(other.submit(cu.cuCtxGetCurrent).result())) == 0
            assert error(other.submit(cu.cuMemAlloc, 8).result()) == "INVALID_CONTEXT"
        ok(cu.cuCtxPushCurrent(ok(cu.cuDevicePrimaryCtxRetain(2))))
        assert int(ok(cu.cuCtxGetDevice())) == 2
        ok(cu.cuCtxPopCurrent())
        assert int(ok(cu.cuCtxPopCurrent())) == int(first)
        assert error(cu.cuCtxPopCurrent()) == "INVALID_CONTEXT"
        assert error(cu.cuDevicePrimaryCtxRetain(4)) == "INVALID_DEVICE"

    simulator.run(check)


def test_a_context_takes_its_memory_and_streams_with_it(simulator):
    def check():
        ok(cu.cuInit(0))
        assert ok(cu.cuDevicePrimaryCtxGetState(0))[1] == 0
        use_gpu(), use_gpu()
        pointer, stream = allocate(MiB), ok(cu.cuStreamCreate(0))
        ok(cu.cuDevicePrimaryCtxRelease(0))
        assert ok(cu.cuDevicePrimaryCtxGetState(0))[1] == 1
        ok(cu.cuDevicePrimaryCtxRelease(0))
        assert ok(cu.cuDevicePrimaryCtxGetState(0))[1] == 0
        assert error(cu.cuMemAlloc(8)) == "CONTEXT_IS_DESTROYED"
        use_gpu()
        assert ok(cu.cuMemGetInfo()) == [1024 * MiB, 1024 * MiB]
        assert error(cu.cuMemFree(pointer)) == "INVALID_VALUE"
        assert error(cu.cuStreamSynchronize(stream)) == "CONTEXT_IS_DESTROYED"

    simulator.run(check)


def test_cuda_is_unusable_after_a_fork(simulator):
    def try_cuda():
        return error(cu.cuInit(0)), error(cu.cuMemAlloc(8))

    def check():
        assert in_fork(try_cuda) == ("CUDA_SUCCESS", "INVALID_CONTEXT")
        use_gpu()
        assert in_fork(try_cuda) == ("NOT_INITIALIZED", "NOT_INITIALIZED")
        assert try_cuda() == ("CUDA_SUCCESS", "CUDA_SUCCESS")

    simulator.run(check)


def test_streams_and_events(simulator):
    def check():
        context = use_gpu()
        stream = ok(cu.cuStreamCreate(1))
        assert int(ok(cu.cuStreamGetCtx(stream))) == int(context)
        start, end = ok(cu.cuEventCreate(0)), ok(cu.cuEventCreate(0))
        ok(cu.cuEventRecord(start, stream))
        assert error(cu.cuEventElapsedTime(start, end)) == "INVALID_HANDLE"
        ok(cu.cuEventRecord(end, cu.CU_STREAM_PER_THREAD))
        ok(cu.cuStreamWaitEvent(stream, end, 0))
        assert ok(cu.cuEventElapsedTime(start, end)) > 0
        ok(cu.cuStreamDestroy(stream))
        assert error(cu.cuStreamQuery(stream)) == "INVALID_HANDLE"
        assert error(cu.cuModuleLoadData(b"kernel")) == "NO_BINARY_FOR_GPU"
        assert error(cu.cuIpcGetMemHandle(allocate(8))) == "NOT_SUPPORTED"

    simulator.run(check)


def test_properties_and_peers(simulate_gpus):
    linked = SimulatedGPU(nvlink=True)
    sim = simulate_gpus([linked, linked, SimulatedGPU("2GiB", unified_memory=True)])

    def check():
        peer, stranger, _ = use_gpu(1), use_gpu(2), use_gpu(0)
        integrated = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED
        assert [ok(cu.cuDeviceGetAttribute(integrated, i)) for i in (0, 2)] == [0, 1]
        assert ok(cu.cuDeviceTotalMem(2)) == 2048 * MiB
        assert int(ok(cu.cuDeviceGetByPCIBusId(ok(cu.cuDeviceGetPCIBusId(16, 2))))) == 2
        assert [ok(cu.cuDeviceCanAccessPeer(0, i)) for i in range(3)] == [0, 1, 0]
        ok(cu.cuCtxEnablePeerAccess(peer, 0))
        assert error(cu.cuCtxEnablePeerAccess(stranger, 0)) == "PEER_ACCESS_UNSUPPORTED"

    sim.run(check)


def test_older_bindings_get_older_functions(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(mig=["256MiB"])])

    def uuids_by_version():
        ok(cu.cuInit(0))
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
        for version in (9020, 12090):
            address, _ = ok(cu.cuGetProcAddress(b"cuDeviceGetUuid", version, 0))
            uuid = ctypes.create_string_buffer(16)
            assert signature(address)(uuid, 0) == 0
            yield uuid.raw.hex()

    expected = [uuid[4:].replace("-", "") for uuid in sim.uuids + sim.mig_uuids(0)]
    assert sim.run(lambda: list(uuids_by_version())) == expected
