/* The driver API: events. An event is a reference to the marker that it last queued. */
#include "cuda_queue.h"

static CUresult check_event(CUevent event)
{
    return handle_is(event, EVENT) ? check_owner(event->owner)
                                   : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuEventCreate(CUevent *event, unsigned int flags)
{
    ENTER();
    REQUIRE(event);
    CUcontext context;
    TRY(current_context(&context));
    if (!(*event = handle_new(EVENT, sizeof **event)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    (*event)->owner = owner_of(context);
    (*event)->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
    ENTER();
    if (!handle_is(event, EVENT))
        return CUDA_ERROR_INVALID_HANDLE;
    work_put(event->work);
    handle_delete(event);
    return CUDA_SUCCESS;
}

static CUresult record(CUevent event, CUstream stream)
{
    TRY(check_event(event));
    if (stream->owner.context != event->owner.context)
        return CUDA_ERROR_INVALID_HANDLE;
    work_put(event->work);
    event->work = NULL;
    event->capture_id = 0;
    if (!stream->capture)
        return queue_work(stream, NULL, NULL, &event->work);
    capture_record(stream, event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    ENTER();
    TRY(stream_open(stream, &stream));
    return record(event, stream);
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, UNUSED unsigned int flags)
{
    return cuEventRecord(event, stream);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, UNUSED unsigned int flags)
{
    ENTER();
    TRY(stream_open(stream, &stream));
    TRY(check_event(event));
    if (stream->capture || event->capture_id)
        return capture_wait(stream, event);
    return queue_work(stream, NULL, event->work, NULL);
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event)
{
    ENTER();
    TRY(given_or_current(&context));
    queue_make_room(&context->records);
    TRY(capture_check_context(context));
    return record(event, &context->records);
}

CUresult cuCtxWaitEvent(CUcontext context, CUevent event)
{
    ENTER();
    TRY(given_or_current(&context));
    queue_make_room(&context->waits);
    TRY(check_event(event));
    TRY(capture_check_context(context));
    if (capture_check_event(event))
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return queue_work(&context->waits, NULL, event->work, NULL);
}

static CUresult observe(CUevent event, enum patience patience)
{
    TRY(check_event(event));
    TRY(capture_check_event(event));
    TRY(capture_check_unsafe_call());
    return event->work ? await_work(event->work, patience) : CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    ENTER();
    return observe(event, NO_WAIT);
}

CUresult cuEventSynchronize(CUevent event)
{
    ENTER();
    TRY(observe(event, WAIT));
    pools_release_excess();
    return CUDA_SUCCESS;
}

static CUresult check_timed(CUevent event)
{
    TRY(check_event(event));
    TRY(capture_check_event(event));
    bool timed = event->work && !(event->flags & CU_EVENT_DISABLE_TIMING);
    return timed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent start, CUevent end)
{
    ENTER();
    REQUIRE(milliseconds);
    TRY(check_timed(start));
    TRY(check_timed(end));
    struct work *first = start->work, *second = end->work;
    first->users++;
    second->users++;
    CUresult result = await_work(first, NO_WAIT);
    if (!result && !(result = await_work(second, NO_WAIT)))
        *milliseconds = (second->finish - first->finish) / 1e6;
    work_put(first);
    work_put(second);
    return result;
}
