/* The driver API: start-up, forking, error texts and finding functions by name. */
#include "cuda_internal.h"

#include <stdlib.h>
#include <string.h>

#include "cuda_tables.h"

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
struct attachment host;
int visible[MAX_GPUS];
int visible_count;

static _Atomic CUresult init_result = CUDA_ERROR_NOT_INITIALIZED;

CUresult initialized(void)
{
    if (init_result != CUDA_SUCCESS)
        return CUDA_ERROR_NOT_INITIALIZED;
    return in_host_function() ? CUDA_ERROR_NOT_PERMITTED : CUDA_SUCCESS;
}

uint64_t next_id(void)
{
    static uint64_t last;
    return ++last;
}

static void before_fork(void)
{
    pthread_mutex_lock(&driver_lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&driver_lock);
}

/* CUDA does not survive a fork, and cannot be started again in the child. */
static void after_fork_in_child(void)
{
    init_result = CUDA_ERROR_NOT_INITIALIZED;
    close_inherited_leases();
    pthread_mutex_unlock(&driver_lock);
}

static void start(void)
{
    if (!machine_attach(&host, getenv(MACHINE_VARIABLE))) {
        init_result = CUDA_ERROR_NO_DEVICE;
    } else if (host.machine->broken) {
        init_result = CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    } else {
        pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
        atexit(abandon_work);
        init_result = choose_visible_devices();
    }
}

CUresult cuInit(unsigned int flags)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    REQUIRE(flags == 0);
    pthread_once(&once, start);
    return init_result;
}

CUresult cuDriverGetVersion(int *version)
{
    REQUIRE(version);
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

/* The body of every function in cuda.h that is not written out. */
int not_simulated(const char *function)
{
    TRY(initialized());
    if (strstr(function, "cuModuleLoad") || strstr(function, "cuLibraryLoad") ||
        strstr(function, "cuLaunchKernel"))
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetProcAddress(const char *name, void **function, int version,
                          cuuint64_t flags, CUdriverProcAddressQueryResult *status)
{
    REQUIRE(name && function);
    CUdriverProcAddressQueryResult found = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    *function = NULL;
    for (const struct entry_point *entry = entry_points; entry->name; entry++) {
        if (strcmp(entry->name, name) != 0)
            continue;
        if (entry->since <= version)
            *function = (void *)entry->function;
        found = *function ? CU_GET_PROC_ADDRESS_SUCCESS
                          : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    }
    if (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
        *function = per_thread_variant(*function);
    if (status)
        *status = found;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
    REQUIRE(name);
    const struct error_name *entry = error_names;
    while (entry->name && entry->code != (int)error)
        entry++;
    *name = entry->name;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static const char *wording(CUresult error)
{
    switch (error) {
    case CUDA_SUCCESS: return "no error";
    case CUDA_ERROR_INVALID_VALUE: return "invalid argument";
    case CUDA_ERROR_OUT_OF_MEMORY: return "out of memory";
    case CUDA_ERROR_NOT_INITIALIZED: return "initialization error";
    case CUDA_ERROR_DEVICE_UNAVAILABLE:
        return "CUDA-capable device(s) is/are busy or unavailable";
    case CUDA_ERROR_NO_DEVICE: return "no CUDA-capable device is detected";
    case CUDA_ERROR_INVALID_DEVICE: return "invalid device ordinal";
    case CUDA_ERROR_INVALID_CONTEXT: return "invalid device context";
    case CUDA_ERROR_INVALID_HANDLE: return "invalid resource handle";
    case CUDA_ERROR_CONTEXT_IS_DESTROYED: return "context is destroyed";
    case CUDA_ERROR_NOT_SUPPORTED: return "operation not supported";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
        return "system has unsupported display driver / cuda driver combination";
    case CUDA_ERROR_NO_BINARY_FOR_GPU: return "the GPU is simulated, and runs no kernel";
    case CUDA_ERROR_NOT_READY: return "device not ready";
    case CUDA_ERROR_NOT_PERMITTED: return "operation not permitted";
    case CUDA_ERROR_ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
    case CUDA_ERROR_LAUNCH_TIMEOUT: return "the launch timed out and was terminated";
    case CUDA_ERROR_ASSERT: return "device-side assert triggered";
    case CUDA_ERROR_ILLEGAL_INSTRUCTION: return "an illegal instruction was encountered";
    case CUDA_ERROR_MISALIGNED_ADDRESS: return "misaligned address";
    case CUDA_ERROR_LAUNCH_FAILED: return "unspecified launch failure";
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
        return "operation not permitted when stream is capturing";
    case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
        return "operation failed due to a previous error during capture";
    case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        return "operation would make the legacy stream depend on a capturing blocking "
               "stream";
    case CUDA_ERROR_UNKNOWN: return "unknown error";
    default: return NULL;
    }
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    TRY(cuGetErrorName(error, text));
    if (wording(error))
        *text = wording(error);
    return CUDA_SUCCESS;
}
