/* The driver API: streams and events.
 *
 * Work is done as it is queued, so every stream is idle and every event is complete. */
#include "cuda_internal.h"

#include <time.h>

/* Streams and events end with their context, also if that is later retained anew. */
struct owner {
    CUcontext context;
    uint64_t context_id;
};

struct CUstream_st {
    enum handle_kind kind;
    struct owner owner;
    unsigned flags;
    int priority;
    uint64_t id;
};

struct CUevent_st {
    enum handle_kind kind;
    struct owner owner;
    unsigned flags;
    bool recorded;
    struct timespec time;
};

enum { LOWEST_PRIORITY = 0, HIGHEST_PRIORITY = -5 };

static CUresult current_owner(struct owner *owner)
{
    TRY(current_context(&owner->context));
    owner->context_id = owner->context->id;
    return CUDA_SUCCESS;
}

static CUresult check_owner(struct owner owner)
{
    if (owner.context->id != owner.context_id)
        return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    return check_context(owner.context);
}

static bool is_default(CUstream stream)
{
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

CUresult stream_context(CUstream stream, CUcontext *context)
{
    if (is_default(stream))
        return current_context(context);
    if (!handle_is(stream, STREAM))
        return CUDA_ERROR_INVALID_HANDLE;
    *context = stream->owner.context;
    return check_owner(stream->owner);
}

static CUresult check_stream(CUstream stream)
{
    CUcontext context;
    return stream_context(stream, &context);
}

static CUresult check_event(CUevent event)
{
    return handle_is(event, EVENT) ? check_owner(event->owner) : CUDA_ERROR_INVALID_HANDLE;
}

static CUresult destroy(void *handle, enum handle_kind kind)
{
    ENTER();
    if (!handle_is(handle, kind))
        return CUDA_ERROR_INVALID_HANDLE;
    handle_delete(handle);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *lowest, int *highest)
{
    TRY(cuCtxSynchronize());
    if (lowest)
        *lowest = LOWEST_PRIORITY;
    if (highest)
        *highest = HIGHEST_PRIORITY;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned int flags, int priority)
{
    ENTER();
    REQUIRE(stream && flags <= CU_STREAM_NON_BLOCKING);
    struct owner owner;
    TRY(current_owner(&owner));
    if (!(*stream = handle_new(STREAM, sizeof **stream)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    priority = priority > LOWEST_PRIORITY ? LOWEST_PRIORITY : priority;
    (*stream)->priority = priority < HIGHEST_PRIORITY ? HIGHEST_PRIORITY : priority;
    (*stream)->owner = owner;
    (*stream)->flags = flags;
    (*stream)->id = next_id();
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned int flags)
{
    return cuStreamCreateWithPriority(stream, flags, LOWEST_PRIORITY);
}

CUresult cuStreamDestroy(CUstream stream)
{
    return destroy(stream, STREAM);
}

CUresult cuStreamQuery(CUstream stream)
{
    ENTER();
    return check_stream(stream);
}

CUresult cuStreamSynchronize(CUstream stream)
{
    return cuStreamQuery(stream);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, UNUSED unsigned int flags)
{
    ENTER();
    TRY(check_stream(stream));
    return check_event(event);
}

/* Defines a function that reports one thing about a stream. */
#define DEFINE_GETTER(function, type, value)                                           \
    CUresult function(CUstream stream, type *out)                                      \
    {                                                                                  \
        ENTER();                                                                       \
        REQUIRE(out);                                                                  \
        CUcontext context;                                                             \
        TRY(stream_context(stream, &context));                                         \
        *out = (value);                                                                \
        return CUDA_SUCCESS;                                                           \
    }

DEFINE_GETTER(cuStreamGetCtx, CUcontext, context)
DEFINE_GETTER(cuStreamGetDevice, CUdevice, context->device)
DEFINE_GETTER(cuStreamGetFlags, unsigned int, is_default(stream) ? 0 : stream->flags)
DEFINE_GETTER(cuStreamGetPriority, int, is_default(stream) ? 0 : stream->priority)
DEFINE_GETTER(cuStreamGetId, unsigned long long,
              is_default(stream) ? context->id : stream->id)
DEFINE_GETTER(cuStreamIsCapturing, CUstreamCaptureStatus, CU_STREAM_CAPTURE_STATUS_NONE)

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *context, CUgreenCtx *green)
{
    if (green)
        *green = NULL;
    return cuStreamGetCtx(stream, context);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    static _Thread_local CUstreamCaptureMode current = CU_STREAM_CAPTURE_MODE_GLOBAL;
    TRY(initialized());
    REQUIRE(mode);
    CUstreamCaptureMode previous = current;
    current = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *data,
                             unsigned int flags)
{
    TRY(cuStreamQuery(stream));
    REQUIRE(callback && !flags);
    callback(stream, CUDA_SUCCESS, data);
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data)
{
    TRY(cuStreamQuery(stream));
    REQUIRE(function);
    function(data);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned int flags)
{
    ENTER();
    REQUIRE(event);
    struct owner owner;
    TRY(current_owner(&owner));
    if (!(*event = handle_new(EVENT, sizeof **event)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    (*event)->owner = owner;
    (*event)->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
    return destroy(event, EVENT);
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    ENTER();
    CUcontext context;
    TRY(stream_context(stream, &context));
    TRY(check_event(event));
    if (context != event->owner.context)
        return CUDA_ERROR_INVALID_HANDLE;
    event->recorded = true;
    clock_gettime(CLOCK_MONOTONIC, &event->time);
    return CUDA_SUCCESS;
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, UNUSED unsigned int flags)
{
    return cuEventRecord(event, stream);
}

CUresult cuEventQuery(CUevent event)
{
    ENTER();
    return check_event(event);
}

CUresult cuEventSynchronize(CUevent event)
{
    return cuEventQuery(event);
}

static CUresult check_timed(CUevent event)
{
    TRY(check_event(event));
    bool timed = event->recorded && !(event->flags & CU_EVENT_DISABLE_TIMING);
    return timed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent start, CUevent end)
{
    ENTER();
    REQUIRE(milliseconds);
    TRY(check_timed(start));
    TRY(check_timed(end));
    *milliseconds = (end->time.tv_sec - start->time.tv_sec) * 1e3 +
                    (end->time.tv_nsec - start->time.tv_nsec) / 1e6;
    return CUDA_SUCCESS;
}
