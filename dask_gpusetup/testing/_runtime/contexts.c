/* The runtime API: the current device, which is that of the thread's driver context. */
#include "runtime.h"

#include "machine.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUcontext retained[MAX_GPUS];

/* The device of a thread that has no context. */
static _Thread_local int chosen;

CUresult primary_context(int device, CUcontext *context)
{
    TRY(cuInit(0));
    HOLD(&lock);
    unsigned flags;
    int active;
    TRY(cuDevicePrimaryCtxGetState(device, &flags, &active));
    if (!retained[device] || !active)
        TRY(cuDevicePrimaryCtxRetain(&retained[device], device));
    *context = retained[device];
    return CUDA_SUCCESS;
}

/* The device whose primary context this is, or -1. */
static int device_of_primary(CUcontext context)
{
    HOLD(&lock);
    for (int device = 0; device < MAX_GPUS; device++)
        if (retained[device] == context)
            return device;
    return -1;
}

static CUresult use_device(int device)
{
    CUcontext context;
    TRY(primary_context(device, &context));
    chosen = device;
    return cuCtxSetCurrent(context);
}

CUresult bind_context(void)
{
    CUcontext context;
    TRY(cuInit(0));
    TRY(cuCtxGetCurrent(&context));
    if (!context)
        return use_device(chosen);
    /* A primary context that was reset starts again on its next use. */
    int device = device_of_primary(context);
    return device < 0 ? CUDA_SUCCESS : use_device(device);
}

cudaError_t cudaSetDevice(int device)
{
    return report(use_device(device));
}

/* This creates no context. */
cudaError_t cudaGetDevice(int *device)
{
    CUcontext context;
    CHECK_VALUE(device);
    TRY(STARTED(cuCtxGetCurrent(&context)));
    *device = context ? device_of_primary(context) : chosen;
    return *device < 0 ? report(cuCtxGetDevice(device)) : cudaSuccess;
}

cudaError_t cudaInitDevice(int device, unsigned int device_flags, unsigned int flags)
{
    CUcontext context;
    if (flags & cudaInitDeviceFlagsAreValid)
        TRY(STARTED(cuDevicePrimaryCtxSetFlags(device, device_flags & ~cudaDeviceMapHost)));
    return report(primary_context(device, &context));
}

cudaError_t cudaSetDeviceFlags(unsigned int flags)
{
    int device;
    TRY(cudaGetDevice(&device));
    return cudaInitDevice(device, flags, cudaInitDeviceFlagsAreValid);
}

cudaError_t cudaGetDeviceFlags(unsigned int *flags)
{
    int device, active;
    TRY(cudaGetDevice(&device));
    CHECK(cuDevicePrimaryCtxGetState(device, flags, &active));
    *flags |= cudaDeviceMapHost;
    return cudaSuccess;
}

cudaError_t cudaDeviceReset(void)
{
    int device;
    TRY(cudaGetDevice(&device));
    return report(cuDevicePrimaryCtxReset(device));
}

cudaError_t cudaDeviceSynchronize(void)
{
    return IN_CONTEXT(cuCtxSynchronize());
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned int flags)
{
    CUcontext context;
    CHECK(primary_context(peer, &context));
    return IN_CONTEXT(cuCtxEnablePeerAccess(context, flags));
}

cudaError_t cudaDeviceDisablePeerAccess(int peer)
{
    CUcontext context;
    CHECK(primary_context(peer, &context));
    return IN_CONTEXT(cuCtxDisablePeerAccess(context));
}
