/* NVML: finding GPUs and MIG instances, and what they are. */
#include "nvml_internal.h"

#include <stdio.h>
#include <string.h>

enum { RECOVERY_ACTION_FIELD = 230 /* which older headers lack */ };

static nvmlReturn_t give_handle(int index, nvmlDevice_t *out)
{
    REQUIRE(out);
    TRY(check_present(gpu_of(handle_of(index))));
    *out = handle_of(index);
    return NVML_SUCCESS;
}

static nvmlReturn_t give_number(unsigned int number, unsigned int *out)
{
    REQUIRE(out);
    *out = number;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount(unsigned int *count)
{
    ENTER();
    return give_number(host.machine->gpu_count, count);
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned int index, nvmlDevice_t *handle)
{
    ENTER();
    REQUIRE(index < (unsigned)host.machine->gpu_count);
    return give_handle(host.machine->gpus[index].device, handle);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *handle)
{
    ENTER();
    REQUIRE(uuid);
    for (int index = 0; index < host.machine->device_count; index++)
        if (strcmp(uuid, host.machine->devices[index].uuid) == 0)
            return give_handle(index, handle);
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char *bus_id, nvmlDevice_t *handle)
{
    ENTER();
    unsigned domain, bus, slot;
    REQUIRE(bus_id && sscanf(bus_id, "%x:%x:%x", &domain, &bus, &slot) == 3);
    for (int gpu = 0; gpu < host.machine->gpu_count; gpu++)
        if (domain == 0 && slot == 0 && bus == (unsigned)pci_bus(gpu))
            return give_handle(host.machine->gpus[gpu].device, handle);
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t handle, char *name, unsigned int length)
{
    ENTER_DEVICE(handle, ANY_DEVICE);
    return copy_text(name, length, device_of(handle)->name);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t handle, char *uuid, unsigned int length)
{
    ENTER_DEVICE(handle, ANY_DEVICE);
    return copy_text(uuid, length, device_of(handle)->uuid);
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t handle, unsigned int *index)
{
    ENTER_DEVICE(handle, ANY_DEVICE);
    const struct device *device = device_of(handle);
    return give_number(device->instance < 0 ? device->gpu : device->instance, index);
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t handle, unsigned int *minor)
{
    ENTER_DEVICE(handle, CARD);
    return give_number(device_of(handle)->gpu, minor);
}

void describe_pci(unsigned char bus, nvmlPciInfo_t *pci)
{
    *pci = (nvmlPciInfo_t){.bus = bus, .pciDeviceId = 0x233010DE};
    snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", bus);
    snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "0000:%02X:00.0", bus);
}

nvmlReturn_t nvmlDeviceGetPciInfo(nvmlDevice_t handle, nvmlPciInfo_t *pci)
{
    ENTER_DEVICE(handle, ANY_DEVICE);
    REQUIRE(pci);
    describe_pci(pci_bus(device_of(handle)->gpu), pci);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t handle, int *major,
                                                int *minor)
{
    ENTER_DEVICE(handle, CARD);
    REQUIRE(major && minor);
    *major = CAPABILITY_MAJOR;
    *minor = CAPABILITY_MINOR;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t handle, nvmlComputeMode_t *mode)
{
    ENTER_DEVICE(handle, CARD);
    REQUIRE(mode);
    *mode = (nvmlComputeMode_t)gpu_of(handle)->compute_mode;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDisplayActive(nvmlDevice_t handle, nvmlEnableState_t *active)
{
    ENTER_DEVICE(handle, CARD);
    REQUIRE(active);
    *active = gpu_of(handle)->display ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDisplayMode(nvmlDevice_t handle, nvmlEnableState_t *connected)
{
    ENTER();
    return nvmlDeviceGetDisplayActive(handle, connected);
}

nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t handle, unsigned int words,
                                      unsigned long *cpus)
{
    ENTER_DEVICE(handle, CARD);
    REQUIRE(words && cpus);
    size_t size = words * sizeof *cpus;
    memset(cpus, 0, size);
    memcpy(cpus, gpu_of(handle)->cpus, size < MAX_CPUS / 8 ? size : MAX_CPUS / 8);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCpuAffinityWithinScope(nvmlDevice_t handle, unsigned int words,
                                                 unsigned long *cpus,
                                                 UNUSED nvmlAffinityScope_t scope)
{
    ENTER();
    return nvmlDeviceGetCpuAffinity(handle, words, cpus);
}

/* The only fields are the recovery action, and those that give UCX the NVLink topology. */
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t handle, int count,
                                      nvmlFieldValue_t *fields)
{
    ENTER_DEVICE(handle, ANY_DEVICE);
    REQUIRE(fields);
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        bool all = field->fieldId == NVML_FI_DEV_NVLINK_LINK_COUNT;
        bool switched = field->fieldId == NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT;
        bool counts = all || (switched && has_switch(gpu_of(handle)));
        field->nvmlReturn = all || switched ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        field->value.uiVal = counts ? link_count(gpu_of(handle)) : 0;
        if (field->fieldId == RECOVERY_ACTION_FIELD) {
            field->nvmlReturn = NVML_SUCCESS;
            field->value.uiVal = gpu_of(handle)->needs_reset; /* 1 asks for a reset */
        }
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t handle, unsigned int *current,
                                  unsigned int *pending)
{
    ENTER_DEVICE(handle, ANY_DEVICE);
    REQUIRE(current && pending);
    if (device_of(handle)->instance >= 0 || gpu_of(handle)->unified_memory)
        return NVML_ERROR_NOT_SUPPORTED;
    bool enabled = gpu_of(handle)->instance_count > 0;
    *current = *pending = enabled ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t handle, unsigned int *count)
{
    ENTER_DEVICE(handle, CARD);
    return give_number(gpu_of(handle)->unified_memory ? 0 : MAX_INSTANCES, count);
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t handle, unsigned int index,
                                                 nvmlDevice_t *instance)
{
    ENTER_DEVICE(handle, CARD);
    REQUIRE(index < MAX_INSTANCES);
    if (index >= (unsigned)gpu_of(handle)->instance_count)
        return NVML_ERROR_NOT_FOUND;
    return give_handle(gpu_of(handle)->instances[index], instance);
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t handle,
                                                          nvmlDevice_t *card)
{
    ENTER_DEVICE(handle, INSTANCE);
    return give_handle(gpu_of(handle)->device, card);
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t handle, unsigned int *answer)
{
    ENTER_DEVICE(handle, ANY_DEVICE);
    return give_number(device_of(handle)->instance >= 0, answer);
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t handle, unsigned int *id)
{
    ENTER_DEVICE(handle, ANY_DEVICE);
    if (device_of(handle)->instance < 0)
        return NVML_ERROR_NOT_SUPPORTED;
    return give_number(gpu_instance_id(device_of(handle)), id);
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t handle, unsigned int *id)
{
    ENTER_DEVICE(handle, ANY_DEVICE);
    if (device_of(handle)->instance < 0)
        return NVML_ERROR_NOT_SUPPORTED;
    return give_number(0, id);
}
