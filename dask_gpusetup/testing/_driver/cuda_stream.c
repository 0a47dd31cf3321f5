/* The driver API: streams. */
#include "cuda_queue.h"

#include <stdlib.h>

#include "cuda_tables.h"

enum { LOWEST_PRIORITY = 0, HIGHEST_PRIORITY = -5 };

static void stream_start(CUstream stream, CUcontext context, unsigned flags)
{
    stream->users++;
    stream->owner = owner_of(context);
    stream->flags = flags;
    stream->id = next_id();
}

void start_own_streams(CUcontext context)
{
    stream_start(&context->legacy, context, CU_STREAM_DEFAULT);
    stream_start(&context->records, context, CU_STREAM_NON_BLOCKING);
    stream_start(&context->waits, context, CU_STREAM_NON_BLOCKING);
}

/* These are never freed, since a capture or pending work may outlive the thread. */
static CUresult per_thread_stream(CUcontext context, CUstream *stream)
{
    static _Thread_local CUstream own;
    for (*stream = own; *stream; *stream = (*stream)->next_of_thread)
        if ((*stream)->owner.context_id == context->id)
            return CUDA_SUCCESS;
    if (!(*stream = calloc(1, sizeof **stream)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    stream_start(*stream, context, CU_STREAM_DEFAULT);
    (*stream)->next_of_thread = own;
    own = *stream;
    return CUDA_SUCCESS;
}

CUresult stream_find(CUstream handle, CUstream *stream)
{
    if (!handle)
        handle = in_per_thread_call ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
    if (handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
        *stream = handle;
        return handle_is(handle, STREAM) ? check_owner(handle->owner)
                                         : CUDA_ERROR_INVALID_HANDLE;
    }
    CUcontext context;
    TRY(current_context(&context));
    *stream = &context->legacy;
    return handle == CU_STREAM_LEGACY ? CUDA_SUCCESS : per_thread_stream(context, stream);
}

CUresult stream_open(CUstream handle, CUstream *stream)
{
    TRY(stream_find(handle, stream));
    queue_make_room(*stream);
    TRY(stream_find(handle, stream));
    return capture_check_stream(*stream);
}

CUresult stream_run(CUstream stream, struct operation *operation, enum patience patience)
{
    struct work *work = NULL;
    CUresult result;
    if (!stream->capture)
        result = queue_work(stream, operation, NULL, &work);
    else if (patience == WAIT)
        result = capture_refuse(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    else
        result = capture_add(stream, operation);
    operation_put(operation);
    if (work && patience == WAIT)
        result = await_work(work, WAIT);
    work_put(work);
    return result;
}

CUresult cuCtxGetStreamPriorityRange(int *lowest, int *highest)
{
    ENTER();
    CUcontext context;
    TRY(current_context(&context));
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
    CUcontext context;
    TRY(current_context(&context));
    if (!(*stream = handle_new(STREAM, sizeof **stream)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    stream_start(*stream, context, flags);
    priority = priority > LOWEST_PRIORITY ? LOWEST_PRIORITY : priority;
    (*stream)->priority = priority < HIGHEST_PRIORITY ? HIGHEST_PRIORITY : priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned int flags)
{
    return cuStreamCreateWithPriority(stream, flags, LOWEST_PRIORITY);
}

/* The work that it has queued goes on. */
CUresult cuStreamDestroy(CUstream stream)
{
    ENTER();
    if (!handle_is(stream, STREAM))
        return CUDA_ERROR_INVALID_HANDLE;
    capture_forget_stream(stream);
    handle_forget(stream);
    stream_put(stream);
    return CUDA_SUCCESS;
}

static CUresult observe(CUstream handle, enum patience patience)
{
    CUstream stream;
    TRY(stream_find(handle, &stream));
    TRY(capture_check_stream(stream));
    if (stream->capture)
        return capture_refuse(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    TRY(capture_check_unsafe_call());
    return await_stream(stream, patience);
}

CUresult cuStreamQuery(CUstream stream)
{
    ENTER();
    return observe(stream, NO_WAIT);
}

CUresult cuStreamSynchronize(CUstream stream)
{
    ENTER();
    TRY(observe(stream, WAIT));
    pools_release_excess();
    return CUDA_SUCCESS;
}

/* Defines a function that reports one thing about a stream. */
#define DEFINE_GETTER(function, type, value)                                           \
    CUresult function(CUstream handle, type *out)                                      \
    {                                                                                  \
        ENTER();                                                                       \
        REQUIRE(out);                                                                  \
        CUstream stream;                                                               \
        TRY(stream_find(handle, &stream));                                             \
        *out = (value);                                                                \
        return CUDA_SUCCESS;                                                           \
    }

DEFINE_GETTER(cuStreamGetCtx, CUcontext, stream->owner.context)
DEFINE_GETTER(cuStreamGetDevice, CUdevice, stream->owner.context->device)
DEFINE_GETTER(cuStreamGetFlags, unsigned int, stream->flags)
DEFINE_GETTER(cuStreamGetPriority, int, stream->priority)
DEFINE_GETTER(cuStreamGetId, unsigned long long, stream->id)

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *context, CUgreenCtx *green)
{
    if (green)
        *green = NULL;
    return cuStreamGetCtx(stream, context);
}
