/* The driver API: the visible devices and their properties. */
#include "cuda_internal.h"

#include <stdio.h>
#include <string.h>

static CUresult check_query(const void *out, CUdevice ordinal)
{
    TRY(initialized());
    REQUIRE(out);
    return check_ordinal(ordinal);
}

CUresult cuDeviceGetCount(int *count)
{
    TRY(check_query(count, 0));
    *count = visible_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    TRY(check_query(device, ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice ordinal)
{
    TRY(check_query(name, ordinal));
    REQUIRE(length > 0);
    snprintf(name, length, "%s", device_at(ordinal)->name);
    return CUDA_SUCCESS;
}

void parse_uuid(const struct device *device, CUuuid *uuid)
{
    const char *digits = device->uuid + strlen("GPU");
    for (size_t i = 0; i < sizeof uuid->bytes; i++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", (unsigned char *)&uuid->bytes[i]);
    }
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice ordinal)
{
    TRY(check_query(uuid, ordinal));
    parse_uuid(device_at(ordinal), uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice ordinal)
{
    TRY(check_query(bytes, ordinal));
    *bytes = device_at(ordinal)->memory;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *bus_id, int length, CUdevice ordinal)
{
    TRY(check_query(bus_id, ordinal));
    REQUIRE(length > 0);
    snprintf(bus_id, length, "0000:%02X:00.0", pci_bus(device_at(ordinal)->gpu));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetByPCIBusId(CUdevice *device, const char *bus_id)
{
    TRY(check_query(device, 0));
    unsigned domain, bus, slot;
    REQUIRE(bus_id && sscanf(bus_id, "%x:%x:%x", &domain, &bus, &slot) == 3);
    for (int ordinal = 0; ordinal < visible_count; ordinal++)
        if (!domain && !slot && bus == (unsigned)pci_bus(device_at(ordinal)->gpu))
            return cuDeviceGet(device, ordinal);
    return CUDA_ERROR_INVALID_DEVICE;
}

/* Whatever is not listed is 0, which for a feature means that it is absent. */
static int attribute_of(CUdevice ordinal, CUdevice_attribute attribute)
{
#define IS(name) case CU_DEVICE_ATTRIBUTE_##name
    switch (attribute) {
    IS(INTEGRATED): return gpu_at(ordinal)->unified_memory;
    IS(COMPUTE_MODE): return gpu_at(ordinal)->compute_mode;
    IS(PCI_BUS_ID): return pci_bus(device_at(ordinal)->gpu);
    IS(COMPUTE_CAPABILITY_MAJOR): return CAPABILITY_MAJOR;
    IS(COMPUTE_CAPABILITY_MINOR): return CAPABILITY_MINOR;
    IS(MULTIPROCESSOR_COUNT): return 132;
    IS(MAX_THREADS_PER_MULTIPROCESSOR): return 2048;
    IS(WARP_SIZE): return 32;
    IS(MAX_THREADS_PER_BLOCK):
    IS(MAX_BLOCK_DIM_X):
    IS(MAX_BLOCK_DIM_Y): return 1024;
    IS(MAX_BLOCK_DIM_Z): return 64;
    IS(MAX_GRID_DIM_X):
    IS(MAX_PITCH): return INT32_MAX;
    IS(MAX_GRID_DIM_Y):
    IS(MAX_GRID_DIM_Z): return 65535;
    IS(MAX_SHARED_MEMORY_PER_BLOCK): return 48 * 1024;
    IS(SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO):
    IS(ASYNC_ENGINE_COUNT): return 2;
    IS(UNIFIED_ADDRESSING):
    IS(CAN_MAP_HOST_MEMORY):
    IS(HOST_REGISTER_SUPPORTED):
    IS(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM):
    IS(MANAGED_MEMORY):
    IS(CONCURRENT_MANAGED_ACCESS):
    IS(CONCURRENT_KERNELS):
    IS(GPU_OVERLAP):
    IS(MEMORY_POOLS_SUPPORTED):
    IS(STREAM_PRIORITIES_SUPPORTED): return 1;
    default: return 0;
    }
#undef IS
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice ordinal)
{
    TRY(check_query(value, ordinal));
    REQUIRE(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
    *value = attribute_of(ordinal, attribute);
    return CUDA_SUCCESS;
}

bool are_peers(CUdevice one, CUdevice other)
{
    return one != other && are_linked(gpu_at(one), gpu_at(other));
}

CUresult cuDeviceCanAccessPeer(int *answer, CUdevice ordinal, CUdevice peer)
{
    TRY(check_query(answer, ordinal));
    TRY(check_ordinal(peer));
    *answer = are_peers(ordinal, peer);
    return CUDA_SUCCESS;
}
