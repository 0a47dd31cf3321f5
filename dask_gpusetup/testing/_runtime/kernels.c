/* The runtime API: kernels can be registered, so that libraries load, but never run.
 *
 * Code from NVIDIA's compiler calls the functions that start with two underscores. Those
 * that ignore their arguments are defined without any, which the C ABI allows. */
#include "runtime.h"

void **__cudaRegisterFatBinary(void)
{
    static void *handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}
void __cudaRegisterHostVar(void) {}
void __cudaRegisterManagedVar(void) {}
void __cudaRegisterUnifiedTable(void) {}

/* The answer is whether the module's managed variables can be used. */
char __cudaInitModule(void)
{
    return 0;
}

/* The body of every function that needs a kernel: _generate.py lists them. `<<<...>>>`
 * drops the result, so its caller learns of the failure from cudaGetLastError. */
int needs_kernel(UNUSED const char *function)
{
    return IN_CONTEXT(CUDA_ERROR_NO_BINARY_FOR_GPU);
}

/* No profiler is ever attached. */
cudaError_t cudaProfilerStart(void)
{
    return IN_CONTEXT(CUDA_SUCCESS);
}

cudaError_t cudaProfilerStop(void)
{
    return IN_CONTEXT(CUDA_SUCCESS);
}
