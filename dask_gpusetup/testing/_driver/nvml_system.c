/* NVML: start-up, faults, versions and error texts. */
#include "nvml_internal.h"

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if CUDA_VERSION < 13000
#define DRIVER_VERSION "575.57.08"
#else
#define DRIVER_VERSION "580.95.05"
#endif

struct attachment host;
static atomic_int init_count;

static bool lists(const char *names, const char *function)
{
    const char *suffix = strstr(function, "_v");
    int length = suffix ? (int)(suffix - function) : (int)strlen(function);
    char entry[128];
    snprintf(entry, sizeof entry, ",%.*s,", length, function);
    return strstr(names, entry) != NULL;
}

static nvmlReturn_t play_faults(const char *function)
{
    if (lists(host.machine->hanging, function))
        for (;;)
            pause();
    if (lists(host.machine->unsupported, function))
        return NVML_ERROR_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

nvmlReturn_t enter(const char *function)
{
    return init_count > 0 ? play_faults(function) : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t check_present(const struct gpu *gpu)
{
    if (!gpu->lost)
        return NVML_SUCCESS;
    return gpu->loss_unexplained ? NVML_ERROR_UNKNOWN : NVML_ERROR_GPU_IS_LOST;
}

nvmlReturn_t enter_device(const char *function, nvmlDevice_t handle, enum accepts kind)
{
    TRY(enter(function));
    uintptr_t offset = (uintptr_t)handle - (uintptr_t)host.machine->devices;
    REQUIRE(offset % sizeof(struct device) == 0 &&
            offset / sizeof(struct device) < (size_t)host.machine->device_count);
    REQUIRE(kind & (device_of(handle)->instance < 0 ? CARD : INSTANCE));
    return check_present(gpu_of(handle));
}

/* The body of every function in nvml.h that is not written out. */
int not_simulated(const char *function)
{
    TRY(enter(function));
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t copy_text(char *out, unsigned int size, const char *text)
{
    REQUIRE(out);
    if (strlen(text) >= size)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    strcpy(out, text);
    return NVML_SUCCESS;
}

static void attach(void)
{
    machine_attach(&host, getenv(MACHINE_VARIABLE));
}

nvmlReturn_t nvmlInitWithFlags(UNUSED unsigned int flags)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, attach);
    if (!host.machine)
        return NVML_ERROR_DRIVER_NOT_LOADED;
    /* Leaving the library out would let a real one be found in its place. */
    if (!host.machine->has_nvml)
        return NVML_ERROR_LIBRARY_NOT_FOUND;
    if (host.machine->broken)
        return NVML_ERROR_LIB_RM_VERSION_MISMATCH;
    /* pynvml's nvmlInit calls this function, so either name means both. */
    TRY(play_faults("nvmlInit"));
    TRY(play_faults(__func__));
    init_count++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit(void)
{
    return nvmlInitWithFlags(0);
}

nvmlReturn_t nvmlShutdown(void)
{
    ENTER();
    init_count--;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned int length)
{
    ENTER();
    return copy_text(version, length, DRIVER_VERSION);
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *version, unsigned int length)
{
    ENTER();
    return copy_text(version, length, NVML_API_VERSION_STR "." DRIVER_VERSION);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version)
{
    ENTER();
    REQUIRE(version);
    *version = CUDA_VERSION;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version)
{
    return nvmlSystemGetCudaDriverVersion(version);
}

nvmlReturn_t nvmlSystemGetProcessName(unsigned int pid, char *name, unsigned int length)
{
    ENTER();
    REQUIRE(name && length);
    char path[32];
    snprintf(path, sizeof path, "/proc/%u/cmdline", pid);
    FILE *command = fopen(path, "re");
    if (!command)
        return NVML_ERROR_NOT_FOUND;
    name[fread(name, 1, length - 1, command)] = '\0';
    fclose(command);
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t result)
{
    switch (result) {
    case NVML_SUCCESS: return "Success";
    case NVML_ERROR_UNINITIALIZED: return "Uninitialized";
    case NVML_ERROR_INVALID_ARGUMENT: return "Invalid Argument";
    case NVML_ERROR_NOT_SUPPORTED: return "Not Supported";
    case NVML_ERROR_NO_PERMISSION: return "Insufficient Permissions";
    case NVML_ERROR_NOT_FOUND: return "Not Found";
    case NVML_ERROR_INSUFFICIENT_SIZE: return "Insufficient Size";
    case NVML_ERROR_DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case NVML_ERROR_TIMEOUT: return "Timeout";
    case NVML_ERROR_LIBRARY_NOT_FOUND: return "NVML Shared Library Not Found";
    case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
    case NVML_ERROR_LIB_RM_VERSION_MISMATCH: return "Driver/library version mismatch";
    case NVML_ERROR_MEMORY: return "Insufficient Memory";
    case NVML_ERROR_ARGUMENT_VERSION_MISMATCH: return "Argument version mismatch";
    default: return "Unknown Error";
    }
}
