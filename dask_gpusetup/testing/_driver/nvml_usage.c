/* NVML: memory in use, and the processes that use it. */
#include "nvml_internal.h"

#include <stdlib.h>

/* For the queries that add up a MIG card's instances, which takes a privilege. */
static nvmlReturn_t enter_aggregate(const char *function, nvmlDevice_t handle)
{
    TRY(enter_device(function, handle, ANY_DEVICE));
    bool refused = gpu_of(handle)->instances_only && device_of(handle)->instance < 0;
    return refused ? NVML_ERROR_NO_PERMISSION : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t handle, nvmlMemory_t *memory)
{
    TRY(enter_aggregate(__func__, handle));
    REQUIRE(memory);
    if (gpu_of(handle)->unified_memory)
        return NVML_ERROR_NOT_SUPPORTED;
    memory->total = device_of(handle)->memory;
    memory->used = machine_used(&host, index_of(handle));
    memory->free = memory->total - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t handle, nvmlMemory_v2_t *memory)
{
    nvmlMemory_t plain;
    TRY(nvmlDeviceGetMemoryInfo(handle, &plain));
    REQUIRE(memory);
    if (memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    memory->total = plain.total;
    memory->used = plain.used;
    memory->free = plain.free;
    memory->reserved = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetBAR1MemoryInfo(nvmlDevice_t handle, nvmlBAR1Memory_t *bar1)
{
    TRY(enter_aggregate(__func__, handle));
    REQUIRE(bar1);
    if (gpu_of(handle)->unified_memory)
        return NVML_ERROR_NOT_SUPPORTED;
    bar1->bar1Total = bar1->bar1Free = device_of(handle)->memory;
    bar1->bar1Used = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t handle, nvmlUtilization_t *rates)
{
    ENTER_DEVICE(handle, ANY_DEVICE);
    REQUIRE(rates);
    if (gpu_of(handle)->instance_count)
        return NVML_ERROR_NOT_SUPPORTED;
    rates->gpu = rates->memory = 0;
    return NVML_SUCCESS;
}

static nvmlProcessInfo_t describe(const struct holding *holding)
{
    const struct device *device = &host.machine->devices[holding->device];
    bool mig = device->instance >= 0;
    return (nvmlProcessInfo_t){
        .pid = holding->pid,
        .usedGpuMemory = holding->bytes,
        .gpuInstanceId = mig ? gpu_instance_id(device) : UINT32_MAX,
        .computeInstanceId = mig ? 0 : UINT32_MAX,
    };
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t handle,
                                                  unsigned int *count,
                                                  nvmlProcessInfo_t *processes)
{
    TRY(enter_aggregate(__func__, handle));
    REQUIRE(count && (processes || *count == 0));
    struct holding *holders = malloc(MAX_HOLDINGS * sizeof *holders);
    if (!holders)
        return NVML_ERROR_MEMORY;
    unsigned room = *count;
    *count = machine_holders(&host, index_of(handle), holders);
    for (unsigned i = 0; i < *count && i < room; i++)
        processes[i] = describe(&holders[i]);
    free(holders);
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t handle,
                                                     unsigned int *count,
                                                     nvmlProcessInfo_v2_t *processes)
{
    return nvmlDeviceGetComputeRunningProcesses(handle, count, processes);
}

static nvmlReturn_t list_none(const char *function, nvmlDevice_t handle, unsigned *count)
{
    TRY(enter_aggregate(function, handle));
    REQUIRE(count);
    *count = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses(nvmlDevice_t handle,
                                                   unsigned int *count,
                                                   UNUSED nvmlProcessInfo_t *processes)
{
    return list_none(__func__, handle, count);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses(nvmlDevice_t handle,
                                                     unsigned int *count,
                                                     UNUSED nvmlProcessInfo_t *processes)
{
    return list_none(__func__, handle, count);
}
