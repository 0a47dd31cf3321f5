/* The runtime API: versions, and what can be asked of a device without a context. */
#include "runtime.h"

#include <string.h>

cudaError_t cudaDriverGetVersion(int *version)
{
    return report(cuDriverGetVersion(version));
}

/* Like NVIDIA's, this starts the driver, which then reads CUDA_VISIBLE_DEVICES. */
cudaError_t cudaRuntimeGetVersion(int *version)
{
    CHECK_VALUE(version);
    cuInit(0);
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function,
                                             unsigned int version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status)
{
    return STARTED(cuGetProcAddress(name, function, version, flags, (void *)status));
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function,
                                    unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status)
{
    return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}

cudaError_t cudaGetDeviceCount(int *count)
{
    CHECK_VALUE(count);
    *count = 0;
    return STARTED(cuDeviceGetCount(count));
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device)
{
    return STARTED(cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device));
}

cudaError_t cudaDeviceGetPCIBusId(char *bus_id, int length, int device)
{
    return STARTED(cuDeviceGetPCIBusId(bus_id, length, device));
}

cudaError_t cudaDeviceGetByPCIBusId(int *device, const char *bus_id)
{
    return STARTED(cuDeviceGetByPCIBusId(device, bus_id));
}

cudaError_t cudaDeviceCanAccessPeer(int *answer, int device, int peer)
{
    return STARTED(cuDeviceCanAccessPeer(answer, device, peer));
}

/* Whatever is not listed is 0, as in the driver. */
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
#define READ(field, name)                                                              \
    CHECK(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_##name, device));           \
    properties->field = value

    int value;
    CHECK_VALUE(properties);
    memset(properties, 0, sizeof *properties);
    TRY(STARTED(cuDeviceGetName(properties->name, sizeof properties->name, device)));
    CHECK(cuDeviceGetUuid_v2(&properties->uuid, device));
    CHECK(cuDeviceTotalMem(&properties->totalGlobalMem, device));
    READ(major, COMPUTE_CAPABILITY_MAJOR);
    READ(minor, COMPUTE_CAPABILITY_MINOR);
    READ(integrated, INTEGRATED);
    READ(pciDomainID, PCI_DOMAIN_ID);
    READ(pciBusID, PCI_BUS_ID);
    READ(pciDeviceID, PCI_DEVICE_ID);
    READ(multiProcessorCount, MULTIPROCESSOR_COUNT);
    READ(warpSize, WARP_SIZE);
    READ(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK);
    READ(maxThreadsPerMultiProcessor, MAX_THREADS_PER_MULTIPROCESSOR);
    READ(maxThreadsDim[0], MAX_BLOCK_DIM_X);
    READ(maxThreadsDim[1], MAX_BLOCK_DIM_Y);
    READ(maxThreadsDim[2], MAX_BLOCK_DIM_Z);
    READ(maxGridSize[0], MAX_GRID_DIM_X);
    READ(maxGridSize[1], MAX_GRID_DIM_Y);
    READ(maxGridSize[2], MAX_GRID_DIM_Z);
    READ(sharedMemPerBlock, MAX_SHARED_MEMORY_PER_BLOCK);
    READ(memPitch, MAX_PITCH);
    READ(asyncEngineCount, ASYNC_ENGINE_COUNT);
    READ(concurrentKernels, CONCURRENT_KERNELS);
    READ(streamPrioritiesSupported, STREAM_PRIORITIES_SUPPORTED);
    READ(unifiedAddressing, UNIFIED_ADDRESSING);
    READ(canMapHostMemory, CAN_MAP_HOST_MEMORY);
    READ(hostRegisterSupported, HOST_REGISTER_SUPPORTED);
    READ(canUseHostPointerForRegisteredMem, CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
    READ(managedMemory, MANAGED_MEMORY);
    READ(concurrentManagedAccess, CONCURRENT_MANAGED_ACCESS);
    READ(memoryPoolsSupported, MEMORY_POOLS_SUPPORTED);
#if CUDART_VERSION < 13000
    READ(computeMode, COMPUTE_MODE);
#endif
    return cudaSuccess;
#undef READ
}
