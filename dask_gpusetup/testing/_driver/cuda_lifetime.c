/* The driver API: making and ending contexts, primary or not.
 *
 * An ended context keeps its handle, since other threads may still have it current. */
#include "cuda_internal.h"

#include <unistd.h>

/* This process's use of each visible device. */
static struct {
    CUcontext primary;
    int active_contexts;
    struct lease lease; /* held while a context is active */
} uses[MAX_GPUS];

const struct lease *lease_of(CUdevice ordinal)
{
    return &uses[ordinal].lease;
}

void close_inherited_leases(void)
{
    for (int ordinal = 0; ordinal < visible_count; ordinal++) {
        if (uses[ordinal].active_contexts)
            close(uses[ordinal].lease.fd);
        uses[ordinal].active_contexts = 0;
    }
}

static CUresult activate(CUcontext context)
{
    CUdevice ordinal = context->device;
    if (context->active && !gpu_at(ordinal)->lost)
        return CUDA_SUCCESS;
    TRY(check_device(ordinal));
    if (uses[ordinal].active_contexts == 0) {
        switch (lease_take(&host, visible[ordinal], &uses[ordinal].lease)) {
        case LEASE_REFUSED: return CUDA_ERROR_DEVICE_UNAVAILABLE;
        case LEASE_FAILED: return CUDA_ERROR_OPERATING_SYSTEM;
        case LEASE_GRANTED: break;
        }
    }
    if (!reserve_memory(ordinal, gpu_at(ordinal)->context_memory, NULL)) {
        if (uses[ordinal].active_contexts == 0)
            lease_drop(&host, &uses[ordinal].lease);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    uses[ordinal].active_contexts++;
    context->active = true;
    context->id = next_id();
    context->peers = 0;
    start_own_streams(context);
    return CUDA_SUCCESS;
}

static void deactivate(CUcontext context)
{
    if (!context->active)
        return;
    CUdevice ordinal = context->device;
    capture_forget_context(context);
    allocation_delete_all(context);
    context->active = false;
    lease_release(&host, lease_of(ordinal), gpu_at(ordinal)->context_memory);
    if (--uses[ordinal].active_contexts == 0) {
        pools_empty(ordinal);
        lease_drop(&host, &uses[ordinal].lease);
    }
}

/* Lets the work of a context that is about to end finish, or fail. */
static void drain(CUcontext context)
{
    if (context->active)
        await_context(context);
}

static CUresult new_context(CUdevice ordinal, CUcontext *context)
{
    if (!(*context = handle_new(CONTEXT, sizeof **context)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    (*context)->device = ordinal;
    return CUDA_SUCCESS;
}

static CUresult primary_context(CUdevice ordinal, CUcontext *context)
{
    TRY(check_ordinal(ordinal));
    if (!uses[ordinal].primary)
        TRY(new_context(ordinal, &uses[ordinal].primary));
    *context = uses[ordinal].primary;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *retained, CUdevice ordinal)
{
    ENTER();
    REQUIRE(retained);
    CUcontext context;
    TRY(primary_context(ordinal, &context));
    TRY(activate(context));
    context->retains++;
    *retained = context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal)
{
    ENTER();
    CUcontext context;
    TRY(primary_context(ordinal, &context));
    if (context->retains == 1)
        drain(context);
    if (context->retains == 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (--context->retains == 0)
        deactivate(context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice ordinal)
{
    ENTER();
    CUcontext context;
    TRY(primary_context(ordinal, &context));
    drain(context);
    deactivate(context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned int *flags, int *active)
{
    ENTER();
    REQUIRE(flags && active);
    CUcontext context;
    TRY(primary_context(ordinal, &context));
    *flags = context->flags;
    *active = context->active;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice ordinal, unsigned int flags)
{
    ENTER();
    REQUIRE(!(flags & ~CU_CTX_FLAGS_MASK));
    CUcontext context;
    TRY(primary_context(ordinal, &context));
    context->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v4(CUcontext *created, UNUSED CUctxCreateParams *parameters,
                        unsigned int flags, CUdevice ordinal)
{
    ENTER();
    REQUIRE(created && !(flags & ~CU_CTX_FLAGS_MASK));
    TRY(check_ordinal(ordinal));
    CUcontext context;
    TRY(new_context(ordinal, &context));
    context->flags = flags;
    CUresult result = activate(context);
    if (result == CUDA_SUCCESS)
        result = push_context(context);
    if (result == CUDA_SUCCESS) {
        *created = context;
    } else {
        deactivate(context);
        handle_delete(context);
    }
    return result;
}

CUresult cuCtxDestroy(CUcontext context)
{
    ENTER();
    REQUIRE(context);
    if (!handle_is(context, CONTEXT) || !context->active ||
        context == uses[context->device].primary)
        return CUDA_ERROR_INVALID_CONTEXT;
    drain(context);
    deactivate(context);
    pop_if_current(context);
    return CUDA_SUCCESS;
}
