/* The driver API: capturing work into a graph, and what is refused meanwhile. */
#include "cuda_queue.h"

#include <stdlib.h>
#include <string.h>

struct capture {
    uint64_t id;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool invalid;
    CUgraph graph;
    int member_count;
    CUstream members[MAX_CAPTURE_STREAMS]; /* the first is where it began */
    struct capture *next;
};

static struct capture *captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static CUcontext context_of(const struct capture *capture)
{
    return capture->members[0]->owner.context;
}

static struct capture *capture_of(CUevent event)
{
    struct capture *capture = captures;
    while (capture && capture->id != event->capture_id)
        capture = capture->next;
    return capture;
}

static CUresult invalidate(struct capture *capture, CUresult error)
{
    if (capture)
        capture->invalid = true;
    return error;
}

CUresult capture_refuse(CUstream stream, CUresult error)
{
    return invalidate(stream->capture, error);
}

static bool forbids_unsafe_calls(const struct capture *capture)
{
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    if (pthread_equal(capture->thread, pthread_self()))
        return capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult capture_check_unsafe_call(void)
{
    CUresult result = CUDA_SUCCESS;
    for (struct capture *each = captures; each; each = each->next)
        if (forbids_unsafe_calls(each))
            result = invalidate(each, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return result;
}

CUresult capture_check_context(CUcontext context)
{
    CUresult result = CUDA_SUCCESS;
    for (struct capture *each = captures; each; each = each->next)
        if (context_of(each) == context)
            result = invalidate(each, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return result;
}

/* Whether work on this stream would implicitly come after captured work. */
static bool would_follow(CUstream stream, const struct capture *capture)
{
    for (int i = 0; i < capture->member_count; i++) {
        CUstream member = capture->members[i];
        if (stream == &member->owner.context->legacy &&
            !(member->flags & CU_STREAM_NON_BLOCKING))
            return true;
    }
    return false;
}

CUresult capture_check_stream(CUstream stream)
{
    if (stream->capture && stream->capture->invalid)
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    CUresult result = CUDA_SUCCESS;
    for (struct capture *each = captures; each; each = each->next)
        if (would_follow(stream, each))
            result = invalidate(each, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    return result;
}

CUresult capture_check_event(CUevent event)
{
    return event->capture_id ? invalidate(capture_of(event), CUDA_ERROR_CAPTURED_EVENT)
                             : CUDA_SUCCESS;
}

CUresult capture_add(CUstream stream, struct operation *operation)
{
    TRY(graph_add(stream->capture->graph, operation));
    stream->point.nodes[stream->member]++;
    return CUDA_SUCCESS;
}

void capture_record(CUstream stream, CUevent event)
{
    event->capture_id = stream->capture->id;
    event->point = stream->point;
}

static void join(struct capture *capture, CUstream stream)
{
    stream->users++;
    stream->capture = capture;
    stream->member = capture->member_count++;
    memset(&stream->point, 0, sizeof stream->point);
    capture->members[stream->member] = stream;
}

CUresult capture_wait(CUstream stream, CUevent event)
{
    if (!event->capture_id)
        return event->work ? capture_refuse(stream, CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
                           : CUDA_SUCCESS;
    struct capture *capture = capture_of(event);
    REQUIRE(capture);
    if (stream == &stream->owner.context->legacy)
        return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture) {
        if (capture->member_count == MAX_CAPTURE_STREAMS)
            return invalidate(capture, CUDA_ERROR_NOT_SUPPORTED);
        join(capture, stream);
    }
    if (stream->capture != capture) {
        capture->invalid = true;
        return capture_refuse(stream, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    }
    for (int i = 0; i < capture->member_count; i++)
        if (event->point.nodes[i] > stream->point.nodes[i])
            stream->point.nodes[i] = event->point.nodes[i];
    return CUDA_SUCCESS;
}

static void capture_delete(struct capture *capture)
{
    struct capture **link = &captures;
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    for (int i = 0; i < capture->member_count; i++) {
        capture->members[i]->capture = NULL;
        stream_put(capture->members[i]);
    }
    if (capture->graph)
        graph_delete(capture->graph);
    free(capture);
}

void capture_forget_stream(CUstream stream)
{
    if (stream->capture && stream->member == 0)
        capture_delete(stream->capture);
}

void capture_forget_context(CUcontext context)
{
    for (struct capture *each = captures, *next; each; each = next) {
        next = each->next;
        if (context_of(each) == context)
            capture_delete(each);
    }
}

bool is_being_captured(CUgraph graph)
{
    const struct capture *capture = captures;
    while (capture && capture->graph != graph)
        capture = capture->next;
    return capture;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    TRY(initialized());
    REQUIRE(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
{
    ENTER();
    TRY(stream_find(stream, &stream));
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    if (stream == &stream->owner.context->legacy)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture)
        return CUDA_ERROR_ILLEGAL_STATE;
    struct capture *capture = calloc(1, sizeof *capture);
    if (!capture || !(capture->graph = graph_new())) {
        free(capture);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    capture->id = next_id();
    capture->mode = mode;
    capture->thread = pthread_self();
    capture->next = captures;
    captures = capture;
    join(capture, stream);
    return CUDA_SUCCESS;
}

/* Whether the first stream has waited for all that the others captured. */
static bool is_joined(const struct capture *capture)
{
    for (int i = 1; i < capture->member_count; i++)
        if (capture->members[0]->point.nodes[i] != capture->members[i]->point.nodes[i])
            return false;
    return true;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
    ENTER();
    TRY(stream_find(stream, &stream));
    if (graph)
        *graph = NULL;
    struct capture *capture = stream->capture;
    if (!capture)
        return CUDA_ERROR_ILLEGAL_STATE;
    if (stream->member != 0)
        return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        !pthread_equal(capture->thread, pthread_self()))
        return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    CUresult result = capture->invalid     ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                      : is_joined(capture) ? CUDA_SUCCESS
                                           : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    if (!result && graph) {
        *graph = capture->graph;
        capture->graph = NULL;
    }
    capture_delete(capture);
    return result;
}

/* Graphs here have no edges, so no dependencies are reported. */
CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus *status,
                                   cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **dependencies,
                                   const CUgraphEdgeData **edges, size_t *count)
{
    ENTER();
    REQUIRE(status);
    TRY(stream_find(stream, &stream));
    for (struct capture *each = captures; each; each = each->next)
        if (would_follow(stream, each))
            return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    const struct capture *capture = stream->capture;
    *status = !capture           ? CU_STREAM_CAPTURE_STATUS_NONE
              : capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                 : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id)
        *id = capture ? capture->id : 0;
    if (graph)
        *graph = capture ? capture->graph : NULL;
    if (dependencies)
        *dependencies = NULL;
    if (edges)
        *edges = NULL;
    if (count)
        *count = 0;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    return cuStreamGetCaptureInfo_v3(stream, status, NULL, NULL, NULL, NULL, NULL);
}
