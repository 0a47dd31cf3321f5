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
    return init_result == CUDA_SUCCESS ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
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
int not_simulated(UNUSED const char *function)
{
    TRY(initialized());
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetProcAddress(const char *name, void **function, int version,
                          UNUSED cuuint64_t flags, CUdriverProcAddressQueryResult *status)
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
