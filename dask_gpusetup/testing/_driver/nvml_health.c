/* NVML: Xid events, ECC counts and remapped rows. */
#include "nvml_internal.h"

#include <stdlib.h>
#include <unistd.h>

enum { POLL_MS = 10 };

struct nvmlEventSet_st {
    uint64_t position;        /* of the next event to look at */
    uint64_t since[MAX_GPUS]; /* 1 + the position when a card was registered; 0: never */
};

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t handle,
                                              unsigned long long *types)
{
    ENTER_DEVICE(handle, CARD);
    REQUIRE(types);
    *types = nvmlEventTypeXidCriticalError;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set)
{
    ENTER();
    REQUIRE(set);
    return (*set = calloc(1, sizeof **set)) ? NVML_SUCCESS : NVML_ERROR_MEMORY;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set)
{
    ENTER();
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t handle, unsigned long long types,
                                      nvmlEventSet_t set)
{
    ENTER_DEVICE(handle, CARD);
    REQUIRE(set);
    if (types & ~nvmlEventTypeXidCriticalError)
        return NVML_ERROR_NOT_SUPPORTED;
    uint64_t *since = &set->since[device_of(handle)->gpu];
    if (types && !*since)
        *since = host.machine->event_count + 1;
    return NVML_SUCCESS;
}

static bool take_event(nvmlEventSet_t set, nvmlEventData_t *data)
{
    struct xid_event event;
    while (machine_next_event(&host, &set->position, &event)) {
        const struct device *device = &host.machine->devices[event.device];
        const struct gpu *gpu = &host.machine->gpus[device->gpu];
        bool mig = device->instance >= 0;
        uint64_t since = set->since[device->gpu];
        /* Without the privilege, only the events of the whole card are reported. */
        if (!since || set->position < since || (mig && gpu->instances_only))
            continue;
        *data = (nvmlEventData_t){
            .device = handle_of(gpu->device),
            .eventType = nvmlEventTypeXidCriticalError,
            .eventData = event.xid,
            .gpuInstanceId = mig ? gpu_instance_id(device) : UINT32_MAX,
            .computeInstanceId = mig ? 0 : UINT32_MAX,
        };
        return true;
    }
    return false;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data,
                                 unsigned int timeout_ms)
{
    ENTER();
    REQUIRE(set && data);
    for (uint64_t waited = 0; !take_event(set, data); waited += POLL_MS) {
        for (int gpu = 0; gpu < host.machine->gpu_count; gpu++)
            if (set->since[gpu])
                TRY(check_present(&host.machine->gpus[gpu]));
        if (waited >= timeout_ms)
            return NVML_ERROR_TIMEOUT;
        usleep(POLL_MS * 1000);
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t handle, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter,
                                         unsigned long long *count)
{
    ENTER_DEVICE(handle, CARD);
    REQUIRE(count && type < NVML_MEMORY_ERROR_TYPE_COUNT &&
            counter < NVML_ECC_COUNTER_TYPE_COUNT);
    const struct gpu *gpu = gpu_of(handle);
    if (gpu->unified_memory)
        return NVML_ERROR_NOT_SUPPORTED;
    if (type == NVML_MEMORY_ERROR_TYPE_CORRECTED)
        *count = 0;
    else
        *count = counter == NVML_VOLATILE_ECC ? gpu->recent_ecc_errors : gpu->ecc_errors;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t handle, unsigned int *correctable,
                                       unsigned int *uncorrectable, unsigned int *pending,
                                       unsigned int *failed)
{
    ENTER_DEVICE(handle, CARD);
    REQUIRE(correctable && uncorrectable && pending && failed);
    const struct gpu *gpu = gpu_of(handle);
    if (gpu->unified_memory || gpu->instance_count)
        return NVML_ERROR_NOT_SUPPORTED;
    *correctable = 0;
    *uncorrectable = gpu->ecc_errors;
    *pending = gpu->recent_ecc_errors > 0;
    *failed = gpu->remap_failed;
    return NVML_SUCCESS;
}
