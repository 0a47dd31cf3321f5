/* The runtime API: each thread's last error, and the texts of errors. */
#include "runtime.h"

#include <stdio.h>

#include "cuda_tables.h"

static _Thread_local cudaError_t last_error;
static _Thread_local char unsupported[128] = "operation not supported";

cudaError_t report_from(const char *function, int result)
{
    if (result == cudaErrorNotSupported)
        snprintf(unsupported, sizeof unsupported,
                 "operation not supported by the GPU simulator (%s)", function);
    if (result != cudaSuccess && result != cudaErrorNotReady)
        last_error = result;
    return result;
}

cudaError_t cudaPeekAtLastError(void)
{
    return last_error;
}

/* A sticky error belongs to the driver's context, so the next call reports it again. */
cudaError_t cudaGetLastError(void)
{
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

/* The body of every function in cuda_runtime_api.h that is not written out. */
int not_simulated(const char *function)
{
    return report_from(function, cudaErrorNotSupported);
}

const char *cudaGetErrorName(cudaError_t error)
{
    for (const struct error_name *entry = error_names; entry->name; entry++)
        if (entry->code == (int)error)
            return entry->name;
    return "unrecognized error code";
}

const char *cudaGetErrorString(cudaError_t error)
{
    if (error == cudaErrorNotSupported)
        return unsupported;
    const char *text;
    return cuGetErrorString((CUresult)error, &text) ? cudaGetErrorName(error) : text;
}
