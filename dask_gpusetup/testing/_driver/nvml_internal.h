/* Shared by the files of libnvidia-ml.so.1. */
#pragma once

#include <nvml.h>

#include "common.h"
#include "machine.h"

extern struct attachment host;

/* What a function accepts as its handle. */
enum accepts { CARD = 1, INSTANCE = 2, ANY_DEVICE = CARD | INSTANCE };

/* Checks that NVML is initialised, then plays any fault set for the function. */
nvmlReturn_t enter(const char *function);
nvmlReturn_t check_present(const struct gpu *gpu);
nvmlReturn_t enter_device(const char *function, nvmlDevice_t handle, enum accepts kind);
nvmlReturn_t copy_text(char *out, unsigned int size, const char *text);
void describe_pci(unsigned char bus, nvmlPciInfo_t *pci);
unsigned link_count(const struct gpu *gpu);
bool has_switch(const struct gpu *gpu);

#define ENTER() TRY(enter(__func__))
#define ENTER_DEVICE(handle, kind) TRY(enter_device(__func__, handle, kind))
#define REQUIRE(condition) TRY((condition) ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT)

/* A handle is the address of the device's entry in the machine. */
static inline nvmlDevice_t handle_of(int index)
{
    return (nvmlDevice_t)&host.machine->devices[index];
}

static inline struct device *device_of(nvmlDevice_t handle)
{
    return (struct device *)handle;
}

static inline int index_of(nvmlDevice_t handle)
{
    return (int)(device_of(handle) - host.machine->devices);
}

static inline struct gpu *gpu_of(nvmlDevice_t handle)
{
    return &host.machine->gpus[device_of(handle)->gpu];
}
