/* The driver API: host functions. Also the stand-in for a kernel that tests can queue. */
#include "cuda_queue.h"

struct host_call {
    struct operation operation;
    CUhostFn function;
    CUstreamCallback callback;
    CUstream handle;
    void *data;
};

/* Only a callback hears of a failed context. A host function is left out. */
static void call_host(const struct operation *operation, CUresult status)
{
    const struct host_call *call = (const struct host_call *)operation;
    if (call->callback)
        call->callback(call->handle, status, call->data);
    else if (!status)
        call->function(call->data);
}

static CUresult queue_call(struct host_call wanted)
{
    ENTER();
    CUstream stream;
    TRY(stream_open(wanted.handle, &stream));
    REQUIRE(wanted.function || wanted.callback);
    if (wanted.callback && stream->capture)
        return capture_refuse(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    struct host_call *call = operation_new(sizeof *call);
    if (!call)
        return CUDA_ERROR_OUT_OF_MEMORY;
    wanted.operation = call->operation;
    *call = wanted;
    call->operation.call = call_host;
    return stream_run(stream, &call->operation, NO_WAIT);
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *data,
                             unsigned int flags)
{
    REQUIRE(!flags);
    return queue_call(
        (struct host_call){.callback = callback, .handle = stream, .data = data});
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data)
{
    return queue_call(
        (struct host_call){.function = function, .handle = stream, .data = data});
}

CUresult cuLaunchHostFunc_v2(CUstream stream, CUhostFn function, void *data,
                             UNUSED unsigned int sync_mode)
{
    return cuLaunchHostFunc(stream, function, data);
}

/* For `queue_kernel` in Python. On CUDA_ERROR_INVALID_VALUE nothing has been queued, and
 * `refused` is the index of the write that lies outside every allocation. */
CUresult control_queue_kernel(CUstream stream, double seconds, CUresult error, int count,
                              const CUdeviceptr *addresses, const char *const *contents,
                              const size_t *sizes, int *refused)
{
    ENTER();
    TRY(stream_open(stream, &stream));
    for (*refused = 0; *refused < count; ++*refused)
        REQUIRE(allocation_around(addresses[*refused], sizes[*refused]));

    struct operation *operation = operation_new(sizeof *operation);
    if (!operation)
        return CUDA_ERROR_OUT_OF_MEMORY;
    operation->duration = seconds * 1e9;
    operation->error = error;
    TRY(stream_run(stream, operation, NO_WAIT));
    for (int i = 0; i < count; i++) {
        TRY(write_new(addresses[i], contents[i], sizes[i], &operation));
        TRY(stream_run(stream, operation, NO_WAIT));
    }
    return CUDA_SUCCESS;
}
