/* The driver API: each thread's stack of contexts, and questions about a context. */
#include "cuda_internal.h"

enum { MAX_DEPTH = 256 };

static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local int depth;
static CUresult faults[MAX_GPUS];

static CUcontext top(void)
{
    return depth ? stack[depth - 1] : NULL;
}

void set_fault(CUdevice ordinal, CUresult error)
{
    faults[ordinal] = error;
    /* The Xids of a memory fault, and of a channel that was stopped. */
    machine_announce(&host, visible[ordinal], error == CUDA_ERROR_ILLEGAL_ADDRESS ? 31 : 43);
}

CUresult check_device(CUdevice ordinal)
{
    return gpu_at(ordinal)->lost ? CUDA_ERROR_UNKNOWN : faults[ordinal];
}

CUresult check_owner(struct owner owner)
{
    if (!owner.context->active || owner.context->id != owner.context_id)
        return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    return check_device(owner.context->device);
}

CUresult check_context(CUcontext context)
{
    return handle_is(context, CONTEXT) ? check_owner(owner_of(context))
                                       : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult current_context(CUcontext *context)
{
    *context = top();
    return check_context(*context);
}

CUresult given_or_current(CUcontext *context)
{
    return *context ? check_context(*context) : current_context(context);
}

CUresult push_context(CUcontext context)
{
    if (!handle_is(context, CONTEXT))
        return CUDA_ERROR_INVALID_CONTEXT;
    if (depth == MAX_DEPTH)
        return CUDA_ERROR_OUT_OF_MEMORY;
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

void pop_if_current(CUcontext context)
{
    if (depth && top() == context)
        depth--;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    ENTER();
    REQUIRE(context);
    return push_context(context);
}

CUresult cuCtxPopCurrent(CUcontext *popped)
{
    ENTER();
    if (popped)
        *popped = top();
    if (!depth)
        return CUDA_ERROR_INVALID_CONTEXT;
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    ENTER();
    if (context && !handle_is(context, CONTEXT))
        return CUDA_ERROR_INVALID_CONTEXT;
    pop_if_current(top());
    return context ? push_context(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    TRY(initialized());
    REQUIRE(context);
    *context = top();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *ordinal, CUcontext context)
{
    ENTER();
    REQUIRE(ordinal);
    /* A context that a kernel has killed still knows its device. */
    CUresult state = given_or_current(&context);
    if (state && !(handle_is(context, CONTEXT) && state == faults[context->device]))
        return state;
    *ordinal = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *ordinal)
{
    return cuCtxGetDevice_v2(ordinal, NULL);
}

CUresult cuCtxSynchronize_v2(CUcontext context)
{
    ENTER();
    TRY(given_or_current(&context));
    TRY(capture_check_context(context));
    TRY(await_context(context));
    pools_release_excess();
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    return cuCtxSynchronize_v2(NULL);
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
    ENTER();
    REQUIRE(id);
    TRY(given_or_current(&context));
    *id = context->id;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetApiVersion(CUcontext context, unsigned int *version)
{
    ENTER();
    REQUIRE(version);
    TRY(given_or_current(&context));
    *version = 3020; /* when the context ABI last changed */
    return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned int *flags)
{
    ENTER();
    REQUIRE(flags);
    TRY(check_context(top()));
    *flags = top()->flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned int flags)
{
    ENTER();
    REQUIRE(!(flags & ~CU_CTX_FLAGS_MASK));
    TRY(check_context(top()));
    top()->flags = flags;
    return CUDA_SUCCESS;
}

static CUresult set_peer_access(CUcontext peer, bool enable)
{
    ENTER();
    TRY(check_context(top()));
    TRY(check_context(peer));
    if (!are_peers(top()->device, peer->device))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    uint64_t bit = (uint64_t)1 << peer->device;
    if (enable == !!(top()->peers & bit))
        return enable ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
                      : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
    top()->peers ^= bit;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, UNUSED unsigned int flags)
{
    return set_peer_access(peer, true);
}

CUresult cuCtxDisablePeerAccess(CUcontext peer)
{
    return set_peer_access(peer, false);
}
